apiVersion: v1
kind: ServiceAccount
metadata:
  name: scaler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: scaler
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get, list, watch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments]
  verbs: [get, list, watch, patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines]
  verbs: [list, watch, patch, delete]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtclusters, kubevirtmachines, kubevirtmachinetemplates]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: scaler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: scaler}
subjects:
- {kind: ServiceAccount, name: scaler}
---
apiVersion: v1
kind: Service
metadata:
  name: scaler
spec:
  type: LoadBalancer
  selector:
    app.kubernetes.io/name: capkv-scaler
  ports:
  - {port: 8086, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scaler
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-scaler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-scaler
    spec:
      serviceAccountName: scaler
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: scaler
        image: ${CAPKV_IMAGE}
        command: [/bin/capkv-provider, autoscaler]
        args:
        - --cluster-name=${CLUSTER_NAME}
        - --cert-dir=/etc/scaler
        - --placement-timeout=${PLACEMENT_TIMEOUT:=5m}
        - --health-addr=:9440
        env:
        - name: CAPKV_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
        ports:
        - {name: grpc, containerPort: 8086}
        - {name: health, containerPort: 9440}
        readinessProbe:
          httpGet: {path: /readyz, port: health}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 256Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: certificates, mountPath: /etc/scaler, readOnly: true}
      volumes:
      - name: certificates
        secret:
          secretName: ${CLUSTER_NAME}-scaler-tls
