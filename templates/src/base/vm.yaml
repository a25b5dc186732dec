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
