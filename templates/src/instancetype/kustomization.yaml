apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# KubeVirt refuses a VM that sets CPU or memory beside an instancetype.
patches:
- target: {kind: KubevirtMachineTemplate}
  patch: |
    - {op: remove, path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/cpu}
    - {op: remove, path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/memory}
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/instancetype
      value:
        kind: VirtualMachineClusterInstancetype
        name: ${INSTANCE_TYPE:=u1.large}
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/preference
      value:
        kind: VirtualMachineClusterPreference
        name: ${INSTANCE_PREFERENCE:=linux}
