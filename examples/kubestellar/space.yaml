# For the workload description space, beside the account of config/infra in the namespace vms.
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: capkv-edge-1
spec:
  # This must match exactly one cluster, or each VM runs more than once.
  clusterSelectors:
  - matchLabels: {name: edge-1}
  downsync:
  - apiGroup: ""
    resources: [namespaces]
    objectNames: [vms]
  - apiGroup: ""
    resources: [secrets]
    namespaces: [vms]
    objectSelectors:
    - matchLabels: {capk.cluster.x-k8s.io/destination: edge-1}
  - apiGroup: kubevirt.io
    resources: [virtualmachines]
    namespaces: [vms]
    objectSelectors:
    - matchLabels: {capk.cluster.x-k8s.io/destination: edge-1}
    wantSingletonReportedState: true
    # KubeVirt adds to a VM's spec where it runs, and a second delivery would take that away.
    createOnly: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capkv-bindings
rules:
- apiGroups: [control.kubestellar.io]
  resources: [bindings]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capkv-bindings
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capkv-bindings}
subjects:
- {kind: ServiceAccount, namespace: vms, name: capkv-infra}
