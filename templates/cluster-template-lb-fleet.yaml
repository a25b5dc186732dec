apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-md-0
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      ${NODE_CONFIG:=#users: none}
      joinConfiguration:
        nodeRegistration:
          criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
          kubeletExtraArgs:
          - name: cloud-provider
            value: external
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  labels:
    capk.cluster.x-k8s.io/cloud-controller: fleet
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  clusterNetwork:
    pods:
      cidrBlocks:
      - "${POD_CIDR:=10.243.0.0/16}"
    serviceDomain: "${DNS_DOMAIN:=${CLUSTER_NAME}.${NAMESPACE}.local}"
    services:
      cidrBlocks:
      - "${SERVICE_CIDR:=10.95.0.0/16}"
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: ${CLUSTER_NAME}-control-plane
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: KubevirtCluster
    name: "${CLUSTER_NAME}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: ${CLUSTER_NAME}-md-0
  namespace: "${NAMESPACE}"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT:=1}
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: ${CLUSTER_NAME}-md-0
  template:
    metadata:
      labels:
        cluster.x-k8s.io/deployment-name: ${CLUSTER_NAME}-md-0
    spec:
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: ${CLUSTER_NAME}-md-0
      clusterName: "${CLUSTER_NAME}"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}"
      version: "${KUBERNETES_VERSION}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  checks:
    nodeStartupTimeoutSeconds: ${NODE_STARTUP_TIMEOUT_SECONDS:=3600}
    unhealthyNodeConditions:
    - status: Unknown
      timeoutSeconds: ${NODE_LOST_TIMEOUT_SECONDS:=300}
      type: Ready
    - status: "False"
      timeoutSeconds: ${NODE_NOT_READY_TIMEOUT_SECONDS:=1800}
      type: Ready
  clusterName: "${CLUSTER_NAME}"
  remediation:
    triggerIf:
      unhealthyLessThanOrEqualTo: 50%
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: ${CLUSTER_NAME}-control-plane
  namespace: "${NAMESPACE}"
spec:
  kubeadmConfigSpec:
    ${NODE_CONFIG:=#users: none}
    initConfiguration:
      nodeRegistration:
        criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
        kubeletExtraArgs:
        - name: cloud-provider
          value: external
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
        kubeletExtraArgs:
        - name: cloud-provider
          value: external
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}"
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  version: "${KUBERNETES_VERSION}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  controlPlaneServiceTemplate:
    spec:
      type: LoadBalancer
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}"
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      virtualMachineBootstrapCheck:
        checkStrategy: none
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              affinity:
                podAntiAffinity:
                  preferredDuringSchedulingIgnoredDuringExecution:
                  - podAffinityTerm:
                      labelSelector:
                        matchLabels:
                          kubevirt.io: virt-launcher
                      matchLabelKeys:
                      - cluster.x-k8s.io/cluster-name
                      - cluster.x-k8s.io/role
                      topologyKey: kubernetes.io/hostname
                    weight: 100
              domain:
                cpu:
                  cores: ${NODE_CPU_CORES:=2}
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: "${NODE_MEMORY:=4Gi}"
              evictionStrategy: External
              volumes:
              - containerDisk:
                  image: "${NODE_VM_IMAGE_TEMPLATE}"
                name: root
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}"
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      virtualMachineBootstrapCheck:
        checkStrategy: none
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              affinity:
                podAntiAffinity:
                  preferredDuringSchedulingIgnoredDuringExecution:
                  - podAffinityTerm:
                      labelSelector:
                        matchLabels:
                          kubevirt.io: virt-launcher
                      matchLabelKeys:
                      - cluster.x-k8s.io/cluster-name
                      - cluster.x-k8s.io/role
                      topologyKey: kubernetes.io/hostname
                    weight: 100
              domain:
                cpu:
                  cores: ${NODE_CPU_CORES:=2}
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: "${NODE_MEMORY:=4Gi}"
              evictionStrategy: External
              volumes:
              - containerDisk:
                  image: "${NODE_VM_IMAGE_TEMPLATE}"
                name: root
