apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  # These must differ from the infra cluster's, which the VMs also see.
  clusterNetwork:
    pods:
      cidrBlocks:
      - ${POD_CIDR:=10.243.0.0/16}
    services:
      cidrBlocks:
      - ${SERVICE_CIDR:=10.95.0.0/16}
    serviceDomain: ${DNS_DOMAIN:=${CLUSTER_NAME}.${NAMESPACE}.local}
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: KubevirtCluster
    name: ${CLUSTER_NAME}
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: ${CLUSTER_NAME}-control-plane
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  controlPlaneServiceTemplate:
    spec:
      type: ClusterIP
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: ${CLUSTER_NAME}
spec:
  clusterName: ${CLUSTER_NAME}
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
  checks:
    # Long enough for a disk import, or for the infra cluster to add a host.
    nodeStartupTimeoutSeconds: ${NODE_STARTUP_TIMEOUT_SECONDS:=3600}
    unhealthyNodeConditions:
    - type: Ready
      status: Unknown
      timeoutSeconds: ${NODE_LOST_TIMEOUT_SECONDS:=300}
    # Nodes are not ready until someone installs a CNI.
    - type: Ready
      status: "False"
      timeoutSeconds: ${NODE_NOT_READY_TIMEOUT_SECONDS:=1800}
  remediation:
    # When most Nodes fail together the cause is shared, and replacing them would only destroy them.
    triggerIf:
      unhealthyLessThanOrEqualTo: 50%
