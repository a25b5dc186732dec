apiVersion: v1
kind: ServiceAccount
metadata:
  name: ccm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ccm
rules:
- apiGroups: [kubevirt.io]
  resources: [virtualmachines, virtualmachineinstances]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
# OpenShift asks for this before a slice may hold an address of the pod network.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices/restricted]
  verbs: [create]
# To pass on warnings about mirrors, and to take over those that have a selector.
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [endpoints]
  verbs: [get, delete]
# Optional: a VM's Pod has its new address as soon as it has migrated.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ccm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ccm}
subjects:
- {kind: ServiceAccount, name: ccm}
