apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-live-resize
rules:
# The provider serves the hooks only while it can read this object.
- apiGroups: [runtime.cluster.x-k8s.io]
  resources: [extensionconfigs]
  resourceNames: [capkv]
  verbs: [get]
# A Machine whose resize cannot finish is replaced.
- apiGroups: [cluster.x-k8s.io]
  resources: [machines]
  verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capk-live-resize
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capk-live-resize}
subjects:
- {kind: ServiceAccount, name: capk-manager, namespace: capk-system}
---
apiVersion: runtime.cluster.x-k8s.io/v1beta2
kind: ExtensionConfig
metadata:
  name: capkv
  annotations:
    runtime.cluster.x-k8s.io/inject-ca-from-secret: capk-system/capk-webhook-service-cert
spec:
  clientConfig:
    service: {name: capk-webhook-service, namespace: capk-system, port: 443}
