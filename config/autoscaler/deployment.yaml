apiVersion: apps/v1
kind: Deployment
metadata:
  name: autoscaler
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cluster-autoscaler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cluster-autoscaler
    spec:
      serviceAccountName: autoscaler
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: autoscaler
        image: registry.k8s.io/autoscaling/cluster-autoscaler:v1.34.3
        command: [/cluster-autoscaler]
        args:
        - --cloud-provider=clusterapi
        - --kubeconfig=/etc/tenant/value
        - --clusterapi-cloud-config-authoritative
        - --node-group-auto-discovery=clusterapi:namespace=default,clusterName=tenant
        resources:
          requests: {cpu: 50m, memory: 128Mi}
          limits: {memory: 2Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
      volumes:
      - name: kubeconfig
        secret: {secretName: tenant-kubeconfig}
