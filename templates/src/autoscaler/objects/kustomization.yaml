apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- autoscaler.yaml
namePrefix: ${CLUSTER_NAME}-
labels:
- includeSelectors: true
  pairs:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
