apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../../../config/ccm
namePrefix: ${CLUSTER_NAME}-
# By these labels the provider deletes the objects along with the cluster.
labels:
- includeSelectors: true
  pairs:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
patches:
- target: {kind: Deployment}
  patch: |
    - op: add
      path: /spec/template/spec/priorityClassName
      value: capk-controllers
    - op: replace
      path: /spec/template/spec/containers/0/image
      value: ${CAPKV_IMAGE:=localhost/capkv:dev}
    - op: replace
      path: /spec/template/spec/containers/0/args/0
      value: --cluster-name=${CLUSTER_NAME}
    - op: replace
      path: /spec/template/spec/volumes/0/secret/secretName
      value: ${CLUSTER_NAME}-kubeconfig
