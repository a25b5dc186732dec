apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The externalgrpc service of one cluster, for an autoscaler that runs inside it. See docs/autoscaler.md.
namespace: ${NAMESPACE}
namePrefix: ${CLUSTER_NAME}-
resources:
- service.yaml
labels:
- includeSelectors: true
  pairs:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
