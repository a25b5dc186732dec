apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi
rules:
- apiGroups: [cdi.kubevirt.io]
  resources: [datavolumes]
  verbs: [get, list, watch, create, delete]
- apiGroups: [snapshot.storage.k8s.io]
  resources: [volumesnapshots]
  verbs: [get, list, watch, create, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, patch]
# With patch, many volumes are plugged in by one edit.
- apiGroups: [kubevirt.io]
  resources: [virtualmachines]
  verbs: [get, list, watch, patch]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstances]
  verbs: [get, list, watch]
- apiGroups: [subresources.kubevirt.io]
  resources: [virtualmachines/addvolume, virtualmachines/removevolume, virtualmachineinstances/removevolume]
  verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: csi}
subjects:
- {kind: ServiceAccount, name: csi}
