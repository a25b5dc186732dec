apiVersion: v1
kind: ServiceAccount
metadata:
  name: capkv-csi
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capkv-csi
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capkv-csi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capkv-csi}
subjects:
- {kind: ServiceAccount, namespace: kube-system, name: capkv-csi}
