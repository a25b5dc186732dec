apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# Template names hold TALOS_CODE too, so that generating again with another one rolls the machines.
resources:
- talos.yaml
patches:
- target: {kind: KubeadmControlPlane|KubeadmConfigTemplate}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: Cluster}
  patch: |
    - {op: replace, path: /spec/controlPlaneRef/kind, value: TalosControlPlane}
- target: {kind: MachineDeployment}
  patch: |
    - {op: replace, path: /spec/template/spec/bootstrap/configRef/kind, value: TalosConfigTemplate}
    - {op: replace, path: /spec/template/spec/bootstrap/configRef/name, value: "${CLUSTER_NAME}-md-0-${TALOS_CODE:=talos}"}
    - {op: replace, path: /spec/template/spec/infrastructureRef/name, value: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${TALOS_CODE:=talos}-${KUBERNETES_VERSION/+/-}}"}
- target: {kind: KubevirtMachineTemplate}
  patch: |
    - op: replace
      path: /spec/template/spec/virtualMachineTemplate/spec/dataVolumeTemplates/0/spec/source
      value:
        pvc:
          namespace: ${NAMESPACE}
          name: ${NODE_VM_IMAGE_TEMPLATE}
    - {op: add, path: /spec/template/spec/virtualMachineTemplate/spec/dataVolumeTemplates/0/spec/storage/volumeMode, value: Block}
- target: {kind: KubevirtMachineTemplate, name: .*-control-plane}
  patch: |
    - {op: replace, path: /metadata/name, value: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${TALOS_CODE:=talos}-${KUBERNETES_VERSION/+/-}}"}
- target: {kind: KubevirtMachineTemplate, name: .*-md-0}
  patch: |
    - {op: replace, path: /metadata/name, value: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${TALOS_CODE:=talos}-${KUBERNETES_VERSION/+/-}}"}
