apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# Every flavor has this. A machine template cannot be edited, so a new version gets new ones, with its image.
# A name cannot hold the plus sign of a vendor's version.
patches:
- target: {kind: KubevirtMachineTemplate, name: .*-control-plane}
  patch: |
    - {op: replace, path: /metadata/name, value: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}"}
- target: {kind: KubeadmControlPlane}
  patch: |
    - op: replace
      path: /spec/machineTemplate/spec/infrastructureRef/name
      value: ${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}
- target: {kind: KubevirtMachineTemplate, name: .*-md-0}
  patch: |
    - {op: replace, path: /metadata/name, value: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}"}
- target: {kind: MachineDeployment}
  patch: |
    - op: replace
      path: /spec/template/spec/infrastructureRef/name
      value: ${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}
