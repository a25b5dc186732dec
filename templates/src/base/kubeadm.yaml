apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: ${CLUSTER_NAME}-control-plane
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  version: ${KUBERNETES_VERSION}
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: ${CLUSTER_NAME}-control-plane
  kubeadmConfigSpec:
    # The variable stands for a whole line, which is a comment by default, since Cluster API refuses empty `users`.
    ${NODE_CONFIG:=#users: none}
    initConfiguration:
      nodeRegistration:
        criSocket: ${CRI_PATH:=unix:///run/containerd/containerd.sock}
    joinConfiguration:
      nodeRegistration:
        criSocket: ${CRI_PATH:=unix:///run/containerd/containerd.sock}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-md-0
spec:
  template:
    spec:
      ${NODE_CONFIG:=#users: none}
      joinConfiguration:
        nodeRegistration:
          criSocket: ${CRI_PATH:=unix:///run/containerd/containerd.sock}
