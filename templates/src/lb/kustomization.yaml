apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubevirtCluster}
  patch: |
    - {op: replace, path: /spec/controlPlaneServiceTemplate/spec/type, value: LoadBalancer}
