apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
- ../external
patches:
- target: {kind: Cluster}
  patch: |
    - {op: add, path: /metadata/labels, value: {capk.cluster.x-k8s.io/cloud-controller: fleet}}
