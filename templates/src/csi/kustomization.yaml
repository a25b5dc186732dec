apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# The CSI driver: its controller beside the VMs, and a ClusterResourceSet that puts its node part into the tenant.
resources:
- objects
patches:
- target: {kind: Cluster}
  patch: |
    {kind: any, metadata: {name: any, labels: {cluster.x-k8s.io/cluster-name: '${CLUSTER_NAME}'}}}
