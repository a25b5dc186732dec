apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubevirtMachineTemplate}
  patch: |
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/networks
      value: [{name: default, pod: {}}]
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/devices/interfaces
      # With no `ports`, every port is forwarded. A node needs all its NodePorts, and passt takes no ranges.
      value: [{name: default, passtBinding: {}}]
