apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubeadmControlPlane}
  patch: |
    - op: add
      path: /metadata/annotations
      value: {controlplane.cluster.x-k8s.io/skip-kube-proxy: ""}
    - op: add
      path: /spec/kubeadmConfigSpec/initConfiguration/skipPhases
      value: [addon/kube-proxy]
