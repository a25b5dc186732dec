apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  clusterNetwork:
    # These must differ from the infra cluster's, which the VMs also see.
    pods:
      cidrBlocks: ["${POD_CIDR:=10.243.0.0/16}"]
    services:
      cidrBlocks: ["${SERVICE_CIDR:=10.95.0.0/16}"]
    serviceDomain: "${DNS_DOMAIN:=cluster.local}"
  topology:
    classRef:
      name: kubevirt-production
    # By default it is the image's tag.
    version: "${KUBERNETES_VERSION:=${NODE_VM_IMAGE_TEMPLATE##*:}}"
    # Where no counts are given clusterctl says 1 and 0, which become 3 and 2 here.
    controlPlane:
      replicas: ${CONTROL_PLANE_REPLICAS:=${CONTROL_PLANE_MACHINE_COUNT/#1/3}}
    workers:
      machineDeployments:
      - class: worker
        name: md-0
        replicas: ${WORKER_REPLICAS:=${WORKER_MACHINE_COUNT/#0/2}}
    variables:
    - name: image
      value: "${NODE_VM_IMAGE_TEMPLATE}"
    - name: cpus
      value: ${NODE_CPU_CORES:=2}
    - name: memory
      value: "${NODE_MEMORY:=4Gi}"
    - name: diskSize
      value: "${ROOT_VOLUME_SIZE:=40Gi}"
    - name: storageClassName
      value: ${STORAGE_CLASS_NAME:=""}
    - name: registryCIDR
      value: ${REGISTRY_CIDR:=""}
    - name: networkKeepsAddresses
      value: ${NETWORK_KEEPS_ADDRESSES:=false}
    - name: networkPlugin
      value:
        enabled: ${NETWORK_PLUGIN:=true}
