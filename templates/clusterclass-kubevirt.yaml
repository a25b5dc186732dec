apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: kubevirt-class-md-0
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt
spec:
  controlPlane:
    healthCheck:
      checks:
        nodeStartupTimeoutSeconds: 3600
        unhealthyNodeConditions:
        - status: Unknown
          timeoutSeconds: 300
          type: Ready
        - status: "False"
          timeoutSeconds: 1800
          type: Ready
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtMachineTemplate
        name: kubevirt-class-control-plane
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: kubevirt-class
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
      kind: KubevirtClusterTemplate
      name: kubevirt-class
  patches:
  - definitions:
    - jsonPatches:
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/volumes
        valueFrom:
          template: '[{"name": "root", "containerDisk": {"image": {{ toJson .image
            }}}}]'
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/cpu/cores
        valueFrom:
          variable: cpuCores
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/memory/guest
        valueFrom:
          variable: memory
      selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtMachineTemplate
        matchResources:
          controlPlane: true
          machineDeploymentClass:
            names:
            - worker
    name: machines
  - definitions:
    - jsonPatches:
      - op: replace
        path: /spec/template/spec/controlPlaneServiceTemplate/spec/type
        valueFrom:
          variable: serviceType
      selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtClusterTemplate
        matchResources:
          infrastructureCluster: true
    name: service
  - definitions:
    - jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/users
        valueFrom:
          variable: users
      selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
    - jsonPatches:
      - op: add
        path: /spec/template/spec/users
        valueFrom:
          variable: users
      selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass:
            names:
            - worker
    enabledIf: '{{ if .users }}true{{ end }}'
    name: users
  variables:
  - name: image
    required: true
    schema:
      openAPIV3Schema:
        description: The container disk that nodes boot from.
        minLength: 1
        type: string
  - name: cpuCores
    required: true
    schema:
      openAPIV3Schema:
        default: 2
        description: CPU cores of a node. A control plane needs 2.
        minimum: 1
        type: integer
  - name: memory
    required: true
    schema:
      openAPIV3Schema:
        default: 4Gi
        description: Memory of a node.
        pattern: ^[0-9]+(\.[0-9]+)?[MGT]i?$
        type: string
  - name: serviceType
    required: true
    schema:
      openAPIV3Schema:
        default: ClusterIP
        description: The type of the API server's Service, when the cluster is made.
        enum:
        - ClusterIP
        - LoadBalancer
        type: string
  - name: users
    required: false
    schema:
      openAPIV3Schema:
        description: Accounts on every node, as in a KubeadmConfig.
        items:
          type: object
          x-kubernetes-preserve-unknown-fields: true
        minItems: 1
        type: array
  workers:
    machineDeployments:
    - bootstrap:
        templateRef:
          apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
          kind: KubeadmConfigTemplate
          name: kubevirt-class-md-0
      class: worker
      healthCheck:
        checks:
          nodeStartupTimeoutSeconds: 3600
          unhealthyNodeConditions:
          - status: Unknown
            timeoutSeconds: 300
            type: Ready
          - status: "False"
            timeoutSeconds: 1800
            type: Ready
        remediation:
          triggerIf:
            unhealthyLessThanOrEqualTo: 2
      infrastructure:
        templateRef:
          apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
          kind: KubevirtMachineTemplate
          name: kubevirt-class-md-0
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: kubevirt-class
spec:
  template:
    spec:
      kubeadmConfigSpec:
        initConfiguration:
          nodeRegistration:
            criSocket: unix:///run/containerd/containerd.sock
        joinConfiguration:
          nodeRegistration:
            criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtClusterTemplate
metadata:
  name: kubevirt-class
spec:
  template:
    spec:
      controlPlaneServiceTemplate:
        spec:
          type: ClusterIP
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: kubevirt-class-control-plane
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
                  cores: 2
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: 4Gi
              evictionStrategy: External
              volumes:
              - containerDisk:
                  image: set-by-the-image-variable
                name: root
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: kubevirt-class-md-0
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
                  cores: 2
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: 4Gi
              evictionStrategy: External
              volumes:
              - containerDisk:
                  image: set-by-the-image-variable
                name: root
