apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../../../config/csi
- resource-set.yaml
namePrefix: ${CLUSTER_NAME}-
# hack/generate.sh writes this file from config/csi-node.
configMapGenerator:
- name: csi-node
  files: [node.yaml]
  options: {disableNameSuffixHash: true}
# By these labels the provider deletes the objects along with the cluster.
labels:
- includeSelectors: true
  pairs:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
patches:
- target: {kind: ConfigMap, name: csi}
  patch: |
    - op: replace
      path: /data/config
      value: |
        storageClasses:
        - name: kubevirt
          default: true
          infraStorageClassName: ${TENANT_STORAGE_CLASS_NAME:=null} # null is the infra cluster's default
          infraSnapshotClassName: ${TENANT_SNAPSHOT_CLASS_NAME:=null} # and so it is here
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
      value: --infra-cluster-labels=cluster.x-k8s.io/cluster-name=${CLUSTER_NAME}
    - op: replace
      path: /spec/template/spec/volumes/0/secret/secretName
      value: ${CLUSTER_NAME}-kubeconfig
