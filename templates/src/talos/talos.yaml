apiVersion: controlplane.cluster.x-k8s.io/v1alpha3
kind: TalosControlPlane
metadata:
  name: ${CLUSTER_NAME}-control-plane
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  version: ${KUBERNETES_VERSION}
  infrastructureTemplate:
    apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
    kind: KubevirtMachineTemplate
    namespace: ${NAMESPACE}
    name: ${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${TALOS_CODE:=talos}-${KUBERNETES_VERSION/+/-}}
  controlPlaneConfig:
    controlplane:
      generateType: controlplane
      talosVersion: ${TALOS_VERSION}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1alpha3
kind: TalosConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-md-0-${TALOS_CODE:=talos}
spec:
  template:
    spec:
      generateType: worker
      talosVersion: ${TALOS_VERSION}
