apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# Kubelets leave their Node to a CCM.
patches:
- target: {kind: KubeadmControlPlane}
  patch: |
    - op: add
      path: /spec/kubeadmConfigSpec/initConfiguration/nodeRegistration/kubeletExtraArgs
      value: [{name: cloud-provider, value: external}]
    - op: add
      path: /spec/kubeadmConfigSpec/joinConfiguration/nodeRegistration/kubeletExtraArgs
      value: [{name: cloud-provider, value: external}]
- target: {kind: KubeadmConfigTemplate}
  patch: |
    - op: add
      path: /spec/template/spec/joinConfiguration/nodeRegistration/kubeletExtraArgs
      value: [{name: cloud-provider, value: external}]
- target: {kind: TalosControlPlane}
  patch: |
    - op: add
      path: /spec/controlPlaneConfig/controlplane/strategicPatches
      value: ["cluster: {externalCloudProvider: {enabled: true}}"]
- target: {kind: TalosConfigTemplate}
  patch: |
    - op: add
      path: /spec/template/spec/strategicPatches
      value: ["cluster: {externalCloudProvider: {enabled: true}}"]
