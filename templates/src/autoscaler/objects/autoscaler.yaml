apiVersion: v1
kind: ServiceAccount
metadata:
  name: autoscaler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: autoscaler
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinepools, machines, machinesets]
  verbs: [get, list, watch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines]
  verbs: [update, patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments/scale]
  verbs: [get, update, patch]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtmachinetemplates]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: autoscaler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: autoscaler}
subjects:
- {kind: ServiceAccount, name: autoscaler}
---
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
        image: ${AUTOSCALER_IMAGE:=registry.k8s.io/autoscaling/cluster-autoscaler:v1.34.3}
        command: [/cluster-autoscaler]
        args:
        - --cloud-provider=clusterapi
        - --kubeconfig=/etc/tenant/value
        - --clusterapi-cloud-config-authoritative
        - --node-group-auto-discovery=clusterapi:namespace=${NAMESPACE},clusterName=${CLUSTER_NAME}
        resources:
          requests: {cpu: 50m, memory: 128Mi}
          limits:
            memory: ${AUTOSCALER_MEMORY_LIMIT:=2Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
      volumes:
      - name: kubeconfig
        secret:
          secretName: ${CLUSTER_NAME}-kubeconfig
