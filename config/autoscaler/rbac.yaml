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
