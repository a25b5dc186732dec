apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: any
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
              # A host drain waits, rather than switching the node off.
              evictionStrategy: External
              # Where it can, one host does not hold a cluster's whole control plane, or all its workers.
              affinity:
                podAntiAffinity:
                  preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    podAffinityTerm:
                      topologyKey: kubernetes.io/hostname
                      labelSelector:
                        matchLabels: {kubevirt.io: virt-launcher}
                      matchLabelKeys: [cluster.x-k8s.io/cluster-name, cluster.x-k8s.io/role]
              domain:
                cpu:
                  cores: ${NODE_CPU_CORES:=2}
                memory:
                  guest: ${NODE_MEMORY:=4Gi}
                devices:
                  networkInterfaceMultiqueue: true
                  disks:
                  - name: root
                    disk: {bus: virtio}
              volumes:
              - name: root
                containerDisk:
                  image: ${NODE_VM_IMAGE_TEMPLATE}
