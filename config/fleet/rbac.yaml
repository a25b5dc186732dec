apiVersion: v1
kind: ServiceAccount
metadata:
  name: capk-fleet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-fleet-role
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [list, watch]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtclusters, kubevirtmachines]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list, watch]
# To tell who may read the metrics.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
# The rest is for tenants whose VMs run in this cluster.
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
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
- apiGroups: [""]
  resources: [endpoints]
  verbs: [get, delete]
# Optional: a VM's Pod has its new address as soon as it has migrated.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capk-fleet-rolebinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capk-fleet-role}
subjects:
- {kind: ServiceAccount, name: capk-fleet}
---
# Optional: an empty ConfigMap records that there is a policy, so that none is lifted by a restart without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capk-fleet-policy-role
rules:
- apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [capk-fleet-has-policy]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capk-fleet-policy-rolebinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capk-fleet-policy-role}
subjects:
- {kind: ServiceAccount, name: capk-fleet}
