apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt-production
spec:
  variables:
  # Of machines. The control plane and each pool can override them.
  - name: image
    required: true
    schema:
      openAPIV3Schema: {type: string, minLength: 1, description: The container disk that nodes boot from.}
  - name: imageImport
    required: false
    schema:
      openAPIV3Schema:
        description: For CDI's import of that image. Each names an object in the infra namespace.
        type: object
        properties:
          secretRef: {type: string, minLength: 1, description: A Secret with accessKeyId and secretKey.}
          certConfigMap: {type: string, minLength: 1, description: A ConfigMap with the registry's authority.}
  - name: cpus
    required: true
    schema:
      openAPIV3Schema: {type: integer, minimum: 1, default: 2, description: A control plane needs 2.}
  - name: memory
    required: true
    schema:
      openAPIV3Schema: {type: string, pattern: '^[0-9]+(\.[0-9]+)?[MGT]i?$', default: 4Gi}
  - name: instancetype
    required: false
    schema:
      openAPIV3Schema: {type: string, description: 'A VirtualMachineClusterInstancetype, in place of cpus and memory.'}
  - name: diskSize
    required: true
    schema:
      openAPIV3Schema: {type: string, pattern: '^[0-9]+[MGT]i?$', default: 40Gi}
  - name: storageClassName
    required: false
    schema:
      openAPIV3Schema: {type: string, description: The infra class of the disk. Empty means the default class.}
  - name: gpus
    required: false
    schema:
      openAPIV3Schema:
        description: For workers, KubeVirt's deviceName of each GPU.
        type: array
        items: {type: string, minLength: 1}
  - name: nodeLabels
    required: false
    schema:
      openAPIV3Schema:
        description: For workers. A kubelet may give itself few labels of Kubernetes' own domains.
        type: object
        additionalProperties: {type: string, pattern: '^([A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?)?$'}
  - name: nodeTaints
    required: false
    schema:
      openAPIV3Schema:
        description: For workers.
        type: array
        items:
          type: object
          required: [key, effect]
          properties:
            key: {type: string, minLength: 1}
            value: {type: string}
            effect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
  - name: secondaryNetwork
    required: false
    schema:
      openAPIV3Schema:
        type: object
        required: [name]
        properties:
          name: {type: string, minLength: 1, description: 'A NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME.'}
          addressPool:
            description: An IPAM pool. Without one the guest must find its own address there.
            type: object
            required: [apiGroup, kind, name]
            properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}}
  - name: sshKeys
    required: false
    schema:
      openAPIV3Schema:
        description: Public keys for the account ops, which may use sudo.
        type: array
        items: {type: string, pattern: '^[a-z][a-z0-9@.-]+ AAAA[^\r\n]+\r?\n?$'}
  - name: registryMirror
    required: false
    schema:
      openAPIV3Schema: {type: string, pattern: '^https?://[!-~]+$', description: A registry that nodes ask first for every image.}
  - name: proxy
    required: false
    schema:
      openAPIV3Schema:
        description: For the nodes' pulls of images.
        type: object
        required: [url]
        properties:
          url: {type: string, pattern: '^https?://[!-~]+$'}
          noProxy:
            type: array
            items: {type: string, pattern: '^[!-~]+$'}
  - name: trustedCA
    required: false
    schema:
      openAPIV3Schema: {type: string, pattern: BEGIN CERTIFICATE, description: 'Authorities that the nodes trust too, as PEM.'}
  - name: preKubeadmCommands
    required: false
    schema:
      openAPIV3Schema:
        description: Shell commands to run on a node before it joins.
        type: array
        items: {type: string, minLength: 1}

  # Of the whole cluster.
  - name: oidc
    required: false
    schema:
      openAPIV3Schema:
        type: object
        required: [issuerURL, clientID]
        properties:
          issuerURL: {type: string, pattern: '^https://'}
          clientID: {type: string, minLength: 1}
          usernameClaim: {type: string, minLength: 1, default: email}
          groupsClaim: {type: string, minLength: 1, default: groups}
  - name: separateHosts
    required: false
    schema:
      openAPIV3Schema:
        type: boolean
        description: A control-plane VM waits rather than share a host with another. A roll then needs one host more than there are members.
  - name: noSpareMember
    required: false
    schema:
      openAPIV3Schema:
        type: boolean
        description: A rollout adds no member first. A live resize then replaces none, but a roll runs one short. It takes three members.
  - name: networkKeepsAddresses
    required: false
    schema:
      openAPIV3Schema:
        type: boolean
        description: The infra network keeps a VM's address on any host. VMs then migrate, and their disks must be ReadWriteMany.
  - name: networkPlugin
    required: true
    schema:
      openAPIV3Schema:
        description: As a KubevirtCluster's addons.network.
        type: object
        default: {}
        properties:
          enabled: {type: boolean, default: true}
          port: {type: integer, minimum: 1, maximum: 65535}
          mtu: {type: integer, minimum: 576, maximum: 65535}
          image: {type: string, minLength: 1}
  - name: isolation
    required: true
    schema:
      openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true, default: {}, description: As a KubevirtCluster's.}
  - name: cloudConfig
    required: false
    schema:
      openAPIV3Schema:
        description: It is laid over the CCM's closed policy.
        type: object
        x-kubernetes-preserve-unknown-fields: true
  - name: tenantStorageClasses
    required: true
    schema:
      openAPIV3Schema:
        description: The CSI driver's storageClasses.
        type: array
        items: {type: object, x-kubernetes-preserve-unknown-fields: true}
        default: [{name: kubevirt, default: true}]
  - name: volumeDeletionPolicy
    required: true
    schema:
      openAPIV3Schema:
        description: What becomes of the tenant's volumes when the cluster is deleted.
        type: string
        enum: [Retain, Delete]
        default: Retain
  - name: imageCache
    required: true
    schema:
      openAPIV3Schema:
        type: object
        default: {}
        properties:
          enabled: {type: boolean, default: true, description: 'Turn it off where a volume is on one host, whose loss would stop all clones.'}
          size: {type: string, pattern: '^[0-9]+[MGT]i?$', default: 25Gi, description: Room for one image.}
  - name: registryCIDR
    required: false
    schema:
      openAPIV3Schema: {type: string, description: 'A private range that the nodes may reach, for their registry or proxy.'}
  - name: autoscalerVersion
    required: false
    schema:
      openAPIV3Schema: {type: string, pattern: '^v[0-9]+\.[0-9]+\.[0-9]+$', description: Runs this release of Cluster Autoscaler.}
  - name: infraSecretName
    required: false
    schema:
      openAPIV3Schema: {type: string, description: A Secret with credentials for a separate infra cluster.}
