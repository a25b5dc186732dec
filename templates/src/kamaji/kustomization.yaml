apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# The control plane runs as Pods in the management cluster, and Kamaji gives it its address.
resources:
- kamaji.yaml
patches:
- target: {kind: KubeadmControlPlane}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: KubevirtMachineTemplate, name: .*-control-plane}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: Cluster}
  patch: |
    - {op: replace, path: /spec/controlPlaneRef/kind, value: KamajiControlPlane}
- target: {kind: KubevirtCluster}
  patch: |
    - {op: add, path: /metadata/annotations, value: {cluster.x-k8s.io/managed-by: kamaji}}
    - {op: remove, path: /spec}
# With no control-plane Machines to count, the base's 50% would never replace a sole worker.
- target: {kind: MachineHealthCheck}
  patch: |
    - {op: replace, path: /spec/remediation/triggerIf/unhealthyLessThanOrEqualTo, value: 2}
