apiVersion: v1
kind: ServiceAccount
metadata:
  name: capkv-infra
---
# Kubernetes fills in a token that lasts until this Secret is deleted.
apiVersion: v1
kind: Secret
metadata:
  name: capkv-infra-token
  annotations:
    kubernetes.io/service-account.name: capkv-infra
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capkv-infra
rules:
- apiGroups: [kubevirt.io]
  resources: [virtualmachines]
  verbs: [get, list, watch, create, delete]
# Optional: keeps a control-plane VM from starting again with a blank disk.
- apiGroups: [kubevirt.io]
  resources: [virtualmachines]
  verbs: [patch]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstances]
  verbs: [get, list, watch, delete]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstancemigrations]
  verbs: [list, watch, create, delete]
- apiGroups: [instancetype.kubevirt.io]
  resources: [virtualmachineinstancetypes]
  verbs: [list, watch]
- apiGroups: [cdi.kubevirt.io]
  resources: [datavolumes]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [snapshot.storage.k8s.io]
  resources: [volumesnapshots]
  verbs: [get, list, watch, create, delete]
# Optional: for a CSI driver that shares these credentials.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, patch]
- apiGroups: [subresources.kubevirt.io]
  resources: [virtualmachines/addvolume, virtualmachines/removevolume]
  verbs: [update]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, patch, delete]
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
# Optional: for spec.isolation.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
# To pass on warnings about VMs and mirrors, and to take over mirrors that have a selector.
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
  name: capkv-infra
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capkv-infra}
subjects:
- {kind: ServiceAccount, name: capkv-infra}
