apiVersion: v1
kind: ServiceAccount
metadata:
  name: capkv-ccm
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capkv-ccm
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [nodes/status, services/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# Its UID tells this tenant's mirrors from those of another cluster with the same name.
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
# To send the traffic of a Local Service only where its Pods are.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capkv-ccm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capkv-ccm}
subjects:
- {kind: ServiceAccount, namespace: kube-system, name: capkv-ccm}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capkv-ccm
  namespace: kube-system
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capkv-ccm
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capkv-ccm}
subjects:
- {kind: ServiceAccount, namespace: kube-system, name: capkv-ccm}
