apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../../../config/autoscaler
namePrefix: ${CLUSTER_NAME}-
labels:
- includeSelectors: true
  pairs:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
patches:
- target: {kind: Deployment}
  patch: |
    - op: replace
      path: /spec/template/spec/containers/0/image
      value: ${AUTOSCALER_IMAGE:=registry.k8s.io/autoscaling/cluster-autoscaler:v1.34.3}
    - op: replace
      path: /spec/template/spec/containers/0/args/3
      value: --node-group-auto-discovery=clusterapi:namespace=${NAMESPACE},clusterName=${CLUSTER_NAME}
    - op: replace
      path: /spec/template/spec/containers/0/resources/limits/memory
      value: ${AUTOSCALER_MEMORY_LIMIT:=2Gi}
    - op: replace
      path: /spec/template/spec/volumes/0/secret/secretName
      value: ${CLUSTER_NAME}-kubeconfig
