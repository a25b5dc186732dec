# A class can hold no variables: the generator fills in their defaults, and a fixed CLUSTER_NAME.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtClusterTemplate
metadata:
  name: ${CLUSTER_NAME}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: ${CLUSTER_NAME}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
      kind: KubevirtClusterTemplate
      name: ${CLUSTER_NAME}
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: ${CLUSTER_NAME}
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtMachineTemplate
        name: ${CLUSTER_NAME}-control-plane
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef:
          apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
          kind: KubeadmConfigTemplate
          name: ${CLUSTER_NAME}-md-0
      infrastructure:
        templateRef:
          apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
          kind: KubevirtMachineTemplate
          name: ${CLUSTER_NAME}-md-0
      healthCheck:
        remediation:
          # This check counts one pool, where the base's 50% would never replace a sole worker.
          triggerIf: {unhealthyLessThanOrEqualTo: 2}
  variables:
  - name: image
    required: true
    schema:
      openAPIV3Schema: {type: string, minLength: 1, description: The container disk that nodes boot from.}
  - name: cpuCores
    required: true
    schema:
      openAPIV3Schema: {type: integer, minimum: 1, default: 2, description: CPU cores of a node. A control plane needs 2.}
  - name: memory
    required: true
    schema:
      openAPIV3Schema: {type: string, pattern: '^[0-9]+(\.[0-9]+)?[MGT]i?$', default: 4Gi, description: Memory of a node.}
  - name: serviceType
    required: true
    schema:
      openAPIV3Schema:
        type: string
        enum: [ClusterIP, LoadBalancer]
        default: ClusterIP
        description: The type of the API server's Service, when the cluster is made.
  - name: users
    required: false
    schema:
      openAPIV3Schema:
        description: Accounts on every node, as in a KubeadmConfig.
        type: array
        minItems: 1
        items: {type: object, x-kubernetes-preserve-unknown-fields: true}
  patches:
  - name: machines
    definitions:
    - selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtMachineTemplate
        matchResources:
          controlPlane: true
          machineDeploymentClass: {names: [worker]}
      jsonPatches:
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/volumes
        valueFrom:
          template: '[{"name": "root", "containerDisk": {"image": {{ toJson .image }}}}]'
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/cpu/cores
        valueFrom: {variable: cpuCores}
      - op: replace
        path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/domain/memory/guest
        valueFrom: {variable: memory}
  - name: service
    definitions:
    - selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtClusterTemplate
        matchResources: {infrastructureCluster: true}
      jsonPatches:
      - op: replace
        path: /spec/template/spec/controlPlaneServiceTemplate/spec/type
        valueFrom: {variable: serviceType}
  - name: users
    enabledIf: '{{ if .users }}true{{ end }}'
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
      - {op: add, path: /spec/template/spec/kubeadmConfigSpec/users, valueFrom: {variable: users}}
    - selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass: {names: [worker]}
      jsonPatches:
      - {op: add, path: /spec/template/spec/users, valueFrom: {variable: users}}
