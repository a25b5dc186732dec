apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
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
  topology:
    classRef:
      name: kubevirt
    controlPlane:
      replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
    variables:
    - name: image
      value: "${NODE_VM_IMAGE_TEMPLATE}"
    - name: cpuCores
      value: ${NODE_CPU_CORES:=2}
    - name: memory
      value: "${NODE_MEMORY:=4Gi}"
    - name: serviceType
      value: "${SERVICE_TYPE:=ClusterIP}"
    version: "${KUBERNETES_VERSION}"
    workers:
      machineDeployments:
      - class: worker
        name: md-0
        replicas: ${WORKER_MACHINE_COUNT:=1}
