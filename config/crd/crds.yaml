apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
  name: kubevirtclusters.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtCluster
    listKind: KubevirtClusterList
    plural: kubevirtclusters
    shortNames: []
    singular: kubevirtcluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels['cluster\.x-k8s\.io/cluster-name']
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      type: string
    - jsonPath: .spec.controlPlaneEndpoint.host
      name: Endpoint
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "The infrastructure of one tenant cluster: the Service in front of its API servers."
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: Where the cluster's VMs run, and how its API server is reached.
            properties:
              addons:
                description: "What the provider runs for the cluster: a CCM, storage, a network plugin and an autoscaler."
                properties:
                  autoscaler:
                    description: Runs Cluster Autoscaler.
                    properties:
                      version:
                        description: A release of the tenant's minor version, such as v1.34.3.
                        pattern: ^v[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$
                        type: string
                    required:
                    - version
                    type: object
                  cloudController:
                    description: >-
                      Runs a CCM with this cloud-config, which may be empty. The provider says where
                      the infra cluster is.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  network:
                    description: Installs Flannel in the tenant. An empty object gives the defaults.
                    properties:
                      image:
                        description: Defaults to Flannel's own image.
                        type: string
                      mtu:
                        description: >-
                          The largest packet that the network between the VMs carries; Pods get 50 bytes
                          less. Defaults to the MTU of each guest's interface.
                        format: int32
                        maximum: 65535
                        minimum: 576
                        type: integer
                      port:
                        description: >-
                          The UDP port of the tunnel. Defaults to 9879, since the infra cluster's own
                          tunnel may use a usual one.
                        format: int32
                        maximum: 65535
                        minimum: 1
                        type: integer
                    type: object
                  storage:
                    description: Runs the CSI driver with this configuration, which holds its storageClasses.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              controlPlaneEndpoint:
                description: >-
                  Address of the tenant's API server. What is left out is filled in from the
                  control-plane Service.
                properties:
                  host:
                    description: IP address or DNS name. Defaults to the Service's address.
                    type: string
                  port:
                    description: >-
                      TCP port. Defaults to 6443 or, for a NodePort Service and a given host, to the
                      node port. If no host is given, the Service listens on it.
                    format: int64
                    type: integer
                type: object
              controlPlaneServiceTemplate:
                description: >-
                  Settings for the control-plane Service, which is named after the Cluster with
                  the suffix -lb.
                properties:
                  metadata:
                    description: >-
                      Namespace, labels and annotations of the Service. It must share a namespace
                      with the VMs.
                    nullable: true
                    properties:
                      annotations:
                        additionalProperties:
                          nullable: true
                          type: string
                        description: Annotations to add.
                        nullable: true
                        type: object
                      labels:
                        additionalProperties:
                          nullable: true
                          type: string
                        description: Labels to add. The provider's ownership labels take precedence.
                        nullable: true
                        type: object
                      namespace:
                        description: >-
                          Namespace in the infra cluster. Defaults to the one that the infra Secret gives
                          or, without such a Secret, to this object's own.
                        nullable: true
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    description: How the Service is exposed.
                    properties:
                      ipFamilies:
                        description: IPv4, IPv6, or both in order of preference.
                        items:
                          type: string
                        type: array
                      ipFamilyPolicy:
                        description: SingleStack, PreferDualStack or RequireDualStack.
                        type: string
                      loadBalancerClass:
                        description: The load-balancer implementation to use. Kubernetes lets it be set only once.
                        type: string
                      loadBalancerSourceRanges:
                        description: >-
                          The CIDRs that may reach the load balancer. Include the management cluster and
                          the VMs.
                        items:
                          type: string
                        type: array
                      ports:
                        description: >-
                          Further ports of the control-plane VMs, such as RKE2's 9345. An entry with the
                          API's own port gives that one's name and targetPort.
                        items:
                          description: A port of a Service.
                          properties:
                            name:
                              description: Defaults to its protocol and number, as in tcp-9345.
                              type: string
                            port:
                              description: The port of the Service.
                              format: int32
                              type: integer
                            protocol:
                              description: TCP (the default), UDP or SCTP.
                              type: string
                            targetPort:
                              description: The port of the VMs. Defaults to port.
                              format: int32
                              type: integer
                          required:
                          - port
                          type: object
                        type: array
                      type:
                        description: >-
                          ClusterIP (the default) reaches the API server from inside the infra cluster
                          only. LoadBalancer needs a load-balancer implementation there. NodePort needs a
                          host in controlPlaneEndpoint. None makes no Service, for a control plane that brings
                          its own endpoint.
                        type: string
                    type: object
                type: object
              csiVolumes:
                description: >-
                  What becomes of the disks that the tenant's CSI driver made, when the cluster
                  is deleted.
                properties:
                  deletionPolicy:
                    description: >-
                      Retain, the default, keeps them and names them in an Event. Delete deletes them
                      after the last VM.
                    enum:
                    - Retain
                    - Delete
                    - null
                    type: string
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      The labels that the driver gives them. Defaults to
                      cluster.x-k8s.io/cluster-name with the Cluster's name.
                    type: object
                type: object
              evacuation:
                description: >-
                  How long VMs with evictionStrategy External may take to leave a host that is
                  being drained.
                properties:
                  drainTimeoutSeconds:
                    description: >-
                      This long after its turn has come, the VM is restarted, whether or not its Node
                      is drained. Defaults to 600. A VM that is to be replaced goes on waiting if the
                      replacement has not begun.
                    format: uint32
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  migrationTimeoutSeconds:
                    description: >-
                      After this long a live migration is given up, and the Node is drained. Time in
                      KubeVirt's queue does not count. Defaults to 900; with 0, no migration is tried.
                    format: uint32
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
              failureDomains:
                description: >-
                  Places that Cluster API can spread machines over. An edit affects only VMs that
                  are not made yet.
                items:
                  description: A group of hosts, another infra cluster, or both.
                  properties:
                    controlPlane:
                      description: Whether control-plane machines may go there. Defaults to true.
                      type: boolean
                    infraClusterSecretRef:
                      description: >-
                        A Secret with credentials for the domain's infra cluster. Defaults to the
                        KubevirtCluster's.
                      properties:
                        apiVersion:
                          description: Accepted and not used.
                          type: string
                        fieldPath:
                          description: Accepted and not used.
                          type: string
                        kind:
                          description: Accepted and not used.
                          type: string
                        name:
                          description: Name of the object.
                          type: string
                        namespace:
                          description: >-
                            Namespace of the object. Defaults to that of the object which holds this
                            reference.
                          type: string
                        resourceVersion:
                          description: Accepted and not used.
                          type: string
                        uid:
                          description: Accepted and not used.
                          type: string
                      type: object
                      x-kubernetes-map-type: atomic
                    kubeStellar:
                      description: Says that those credentials lead to a KubeStellar workload description space.
                      properties:
                        destination:
                          description: >-
                            The value of the label capk.cluster.x-k8s.io/destination on the VMs and their
                            Secrets, by which a BindingPolicy sends them to one cluster.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?$
                          type: string
                      required:
                      - destination
                      type: object
                    name:
                      description: The name that Machines use for it.
                      maxLength: 256
                      minLength: 1
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: Labels of the hosts. They are added to the node selector of the VM's template.
                      type: object
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: >-
                      kubeStellar needs an infraClusterSecretRef that leads to the workload
                      description space
                    rule: "!has(self.kubeStellar) || has(self.infraClusterSecretRef)"
                maxItems: 100
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              imageCache:
                description: >-
                  Imports a node image once for the infra namespace, and has new VMs clone their
                  disks from that. An empty object gives the defaults. Without it each VM imports
                  its own.
                properties:
                  size:
                    description: >-
                      Room for one image, such as 25Gi. Disks of this size or more then share it.
                      Defaults to each disk's own size.
                    pattern: ^[0-9]{1,12}[MGT]i?$
                    type: string
                type: object
              infraClusterSecretRef:
                description: "A Secret with credentials for the cluster that runs KubeVirt: key kubeconfig and, optionally, key namespace. Without it, VMs run in the management cluster."
                properties:
                  apiVersion:
                    description: Accepted and not used.
                    type: string
                  fieldPath:
                    description: Accepted and not used.
                    type: string
                  kind:
                    description: Accepted and not used.
                    type: string
                  name:
                    description: Name of the object.
                    type: string
                  namespace:
                    description: >-
                      Namespace of the object. Defaults to that of the object which holds this
                      reference.
                    type: string
                  resourceVersion:
                    description: Accepted and not used.
                    type: string
                  uid:
                    description: Accepted and not used.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
              isolation:
                description: >-
                  Keeps a NetworkPolicy for the VMs, which closes the infra cluster and other
                  tenants in both directions. An empty object gives the defaults. Without it there is
                  no policy.
                properties:
                  allowOutside:
                    description: Whether the VMs may reach public addresses. Defaults to true.
                    type: boolean
                  closedCIDRs:
                    description: >-
                      Further ranges to close, such as the hosts' or the Pods' if those are public.
                      Private and link-local ranges are closed anyway.
                    items:
                      type: string
                    maxItems: 100
                    type: array
                  egress:
                    description: What else the VMs may reach, even in a closed range.
                    items:
                      description: Addresses or Pods, and ports.
                      properties:
                        cidr:
                          description: A range such as 192.0.2.0/24.
                          type: string
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: The Pods' labels. Defaults to every Pod of the namespace.
                          type: object
                        namespaceName:
                          description: The Pods' namespace in the infra cluster. Defaults to the VMs' own.
                          type: string
                        ports:
                          description: Defaults to all.
                          items:
                            description: One port, or several in a row.
                            properties:
                              endPort:
                                description: The last port. Defaults to the first.
                                format: int32
                                maximum: 65535
                                minimum: 1
                                type: integer
                              port:
                                description: The first port.
                                format: int32
                                maximum: 65535
                                minimum: 1
                                type: integer
                              protocol:
                                description: TCP (the default), UDP or SCTP.
                                pattern: ^(TCP|UDP|SCTP)$
                                type: string
                            required:
                            - port
                            type: object
                          maxItems: 100
                          minItems: 1
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: give either cidr, or namespaceName and matchLabels or one of those
                        rule: has(self.cidr) != (has(self.namespaceName) || has(self.matchLabels))
                    maxItems: 100
                    type: array
                  ingress:
                    description: What else may reach the VMs.
                    items:
                      description: Addresses or Pods, and ports.
                      properties:
                        cidr:
                          description: A range such as 192.0.2.0/24.
                          type: string
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: The Pods' labels. Defaults to every Pod of the namespace.
                          type: object
                        namespaceName:
                          description: The Pods' namespace in the infra cluster. Defaults to the VMs' own.
                          type: string
                        ports:
                          description: Defaults to all.
                          items:
                            description: One port, or several in a row.
                            properties:
                              endPort:
                                description: The last port. Defaults to the first.
                                format: int32
                                maximum: 65535
                                minimum: 1
                                type: integer
                              port:
                                description: The first port.
                                format: int32
                                maximum: 65535
                                minimum: 1
                                type: integer
                              protocol:
                                description: TCP (the default), UDP or SCTP.
                                pattern: ^(TCP|UDP|SCTP)$
                                type: string
                            required:
                            - port
                            type: object
                          maxItems: 100
                          minItems: 1
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: give either cidr, or namespaceName and matchLabels or one of those
                        rule: has(self.cidr) != (has(self.namespaceName) || has(self.matchLabels))
                    maxItems: 100
                    type: array
                  nodePortRange:
                    description: >-
                      The tenant's range of NodePorts, which its load balancers send to. Defaults to
                      30000-32767.
                    pattern: ^[0-9]{1,5}-[0-9]{1,5}$
                    type: string
                type: object
              networkKeepsAddresses:
                description: >-
                  Says that the infra cluster's network gives a VM the same addresses after a
                  restart or a migration. Only then may a control-plane VM be restarted or migrated,
                  since etcd is bound to its address.
                type: boolean
              sshKeys:
                description: >-
                  The key pair of the ssh bootstrap check. By default one is made when a machine
                  first needs it, in the Secret NAME-ssh-keys.
                properties:
                  configRef:
                    description: Written by the Go provider, and not used.
                    properties:
                      apiVersion:
                        description: Accepted and not used.
                        type: string
                      fieldPath:
                        description: Accepted and not used.
                        type: string
                      kind:
                        description: Accepted and not used.
                        type: string
                      name:
                        description: Name of the object.
                        type: string
                      namespace:
                        description: >-
                          Namespace of the object. Defaults to that of the object which holds this
                          reference.
                        type: string
                      resourceVersion:
                        description: Accepted and not used.
                        type: string
                      uid:
                        description: Accepted and not used.
                        type: string
                    type: object
                    x-kubernetes-map-type: atomic
                  dataSecretName:
                    description: Name of a Secret whose key `key` is an unencrypted ECDSA or Ed25519 private key.
                    type: string
                type: object
              stopOnVersionMismatch:
                description: >-
                  Once a Node shows that an image lacks the version of Kubernetes that its
                  Machine asks for, no further VM is made from that pair. Otherwise this is only reported.
                type: boolean
            type: object
          status:
            description: What the provider last saw.
            properties:
              conditions:
                description: >-
                  Ready, LoadBalancerAvailable, Paused, with spec.isolation Isolated, with
                  spec.addons AddonsInstalled and, only while false, ServiceUpToDate, DomainsServed and
                  ControlPlaneSpread. The message of Ready says what is being waited for.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and what to do about it.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: A fixed word for the cause.
                      type: string
                    status:
                      description: "Whether it holds: True, False or Unknown."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect described, such as Ready.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              failureDomains:
                description: The failure domains of the spec, as Cluster API reads them.
                items:
                  description: A place that machines can be put in.
                  properties:
                    attributes:
                      additionalProperties:
                        type: string
                      description: Free-form details.
                      type: object
                    controlPlane:
                      description: Whether control-plane machines may go there.
                      type: boolean
                    name:
                      description: The name that Machines use for it.
                      maxLength: 256
                      minLength: 1
                      type: string
                  required:
                  - name
                  type: object
                type: array
              initialization:
                description: Tells Cluster API that machines can be made.
                properties:
                  provisioned:
                    description: True once the infrastructure has been usable. It does not return to false.
                    type: boolean
                type: object
              observedGeneration:
                description: The metadata.generation that this status describes.
                format: int64
                type: integer
              ready:
                default: false
                description: True while the control-plane endpoint is in place.
                type: boolean
            type: object
        title: KubevirtCluster
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
  name: kubevirtclustertemplates.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtClusterTemplate
    listKind: KubevirtClusterTemplateList
    plural: kubevirtclustertemplates
    shortNames:
    - kct
    singular: kubevirtclustertemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The pattern from which a ClusterClass makes KubevirtClusters.
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: The KubevirtCluster to make. It cannot be changed.
            properties:
              template:
                description: Metadata and spec of each KubevirtCluster.
                properties:
                  metadata:
                    description: Labels and annotations of the KubevirtCluster.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations to add.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels to add.
                        type: object
                    type: object
                  spec:
                    description: Spec of the KubevirtCluster.
                    properties:
                      addons:
                        description: "What the provider runs for the cluster: a CCM, storage, a network plugin and an autoscaler."
                        properties:
                          autoscaler:
                            description: Runs Cluster Autoscaler.
                            properties:
                              version:
                                description: A release of the tenant's minor version, such as v1.34.3.
                                pattern: ^v[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$
                                type: string
                            required:
                            - version
                            type: object
                          cloudController:
                            description: >-
                              Runs a CCM with this cloud-config, which may be empty. The provider says where
                              the infra cluster is.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          network:
                            description: Installs Flannel in the tenant. An empty object gives the defaults.
                            properties:
                              image:
                                description: Defaults to Flannel's own image.
                                type: string
                              mtu:
                                description: >-
                                  The largest packet that the network between the VMs carries; Pods get 50 bytes
                                  less. Defaults to the MTU of each guest's interface.
                                format: int32
                                maximum: 65535
                                minimum: 576
                                type: integer
                              port:
                                description: >-
                                  The UDP port of the tunnel. Defaults to 9879, since the infra cluster's own
                                  tunnel may use a usual one.
                                format: int32
                                maximum: 65535
                                minimum: 1
                                type: integer
                            type: object
                          storage:
                            description: Runs the CSI driver with this configuration, which holds its storageClasses.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                      controlPlaneEndpoint:
                        description: >-
                          Address of the tenant's API server. What is left out is filled in from the
                          control-plane Service.
                        properties:
                          host:
                            description: IP address or DNS name. Defaults to the Service's address.
                            type: string
                          port:
                            description: >-
                              TCP port. Defaults to 6443 or, for a NodePort Service and a given host, to the
                              node port. If no host is given, the Service listens on it.
                            format: int64
                            type: integer
                        type: object
                      controlPlaneServiceTemplate:
                        description: >-
                          Settings for the control-plane Service, which is named after the Cluster with
                          the suffix -lb.
                        properties:
                          metadata:
                            description: >-
                              Namespace, labels and annotations of the Service. It must share a namespace
                              with the VMs.
                            nullable: true
                            properties:
                              annotations:
                                additionalProperties:
                                  nullable: true
                                  type: string
                                description: Annotations to add.
                                nullable: true
                                type: object
                              labels:
                                additionalProperties:
                                  nullable: true
                                  type: string
                                description: Labels to add. The provider's ownership labels take precedence.
                                nullable: true
                                type: object
                              namespace:
                                description: >-
                                  Namespace in the infra cluster. Defaults to the one that the infra Secret gives
                                  or, without such a Secret, to this object's own.
                                nullable: true
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            description: How the Service is exposed.
                            properties:
                              ipFamilies:
                                description: IPv4, IPv6, or both in order of preference.
                                items:
                                  type: string
                                type: array
                              ipFamilyPolicy:
                                description: SingleStack, PreferDualStack or RequireDualStack.
                                type: string
                              loadBalancerClass:
                                description: The load-balancer implementation to use. Kubernetes lets it be set only once.
                                type: string
                              loadBalancerSourceRanges:
                                description: >-
                                  The CIDRs that may reach the load balancer. Include the management cluster and
                                  the VMs.
                                items:
                                  type: string
                                type: array
                              ports:
                                description: >-
                                  Further ports of the control-plane VMs, such as RKE2's 9345. An entry with the
                                  API's own port gives that one's name and targetPort.
                                items:
                                  description: A port of a Service.
                                  properties:
                                    name:
                                      description: Defaults to its protocol and number, as in tcp-9345.
                                      type: string
                                    port:
                                      description: The port of the Service.
                                      format: int32
                                      type: integer
                                    protocol:
                                      description: TCP (the default), UDP or SCTP.
                                      type: string
                                    targetPort:
                                      description: The port of the VMs. Defaults to port.
                                      format: int32
                                      type: integer
                                  required:
                                  - port
                                  type: object
                                type: array
                              type:
                                description: >-
                                  ClusterIP (the default) reaches the API server from inside the infra cluster
                                  only. LoadBalancer needs a load-balancer implementation there. NodePort needs a
                                  host in controlPlaneEndpoint. None makes no Service, for a control plane that brings
                                  its own endpoint.
                                type: string
                            type: object
                        type: object
                      csiVolumes:
                        description: >-
                          What becomes of the disks that the tenant's CSI driver made, when the cluster
                          is deleted.
                        properties:
                          deletionPolicy:
                            description: >-
                              Retain, the default, keeps them and names them in an Event. Delete deletes them
                              after the last VM.
                            enum:
                            - Retain
                            - Delete
                            - null
                            type: string
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              The labels that the driver gives them. Defaults to
                              cluster.x-k8s.io/cluster-name with the Cluster's name.
                            type: object
                        type: object
                      evacuation:
                        description: >-
                          How long VMs with evictionStrategy External may take to leave a host that is
                          being drained.
                        properties:
                          drainTimeoutSeconds:
                            description: >-
                              This long after its turn has come, the VM is restarted, whether or not its Node
                              is drained. Defaults to 600. A VM that is to be replaced goes on waiting if the
                              replacement has not begun.
                            format: uint32
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                          migrationTimeoutSeconds:
                            description: >-
                              After this long a live migration is given up, and the Node is drained. Time in
                              KubeVirt's queue does not count. Defaults to 900; with 0, no migration is tried.
                            format: uint32
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                        type: object
                      failureDomains:
                        description: >-
                          Places that Cluster API can spread machines over. An edit affects only VMs that
                          are not made yet.
                        items:
                          description: A group of hosts, another infra cluster, or both.
                          properties:
                            controlPlane:
                              description: Whether control-plane machines may go there. Defaults to true.
                              type: boolean
                            infraClusterSecretRef:
                              description: >-
                                A Secret with credentials for the domain's infra cluster. Defaults to the
                                KubevirtCluster's.
                              properties:
                                apiVersion:
                                  description: Accepted and not used.
                                  type: string
                                fieldPath:
                                  description: Accepted and not used.
                                  type: string
                                kind:
                                  description: Accepted and not used.
                                  type: string
                                name:
                                  description: Name of the object.
                                  type: string
                                namespace:
                                  description: >-
                                    Namespace of the object. Defaults to that of the object which holds this
                                    reference.
                                  type: string
                                resourceVersion:
                                  description: Accepted and not used.
                                  type: string
                                uid:
                                  description: Accepted and not used.
                                  type: string
                              type: object
                              x-kubernetes-map-type: atomic
                            kubeStellar:
                              description: Says that those credentials lead to a KubeStellar workload description space.
                              properties:
                                destination:
                                  description: >-
                                    The value of the label capk.cluster.x-k8s.io/destination on the VMs and their
                                    Secrets, by which a BindingPolicy sends them to one cluster.
                                  maxLength: 63
                                  pattern: ^[A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?$
                                  type: string
                              required:
                              - destination
                              type: object
                            name:
                              description: The name that Machines use for it.
                              maxLength: 256
                              minLength: 1
                              type: string
                            nodeSelector:
                              additionalProperties:
                                type: string
                              description: Labels of the hosts. They are added to the node selector of the VM's template.
                              type: object
                          required:
                          - name
                          type: object
                          x-kubernetes-validations:
                          - message: >-
                              kubeStellar needs an infraClusterSecretRef that leads to the workload
                              description space
                            rule: "!has(self.kubeStellar) || has(self.infraClusterSecretRef)"
                        maxItems: 100
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      imageCache:
                        description: >-
                          Imports a node image once for the infra namespace, and has new VMs clone their
                          disks from that. An empty object gives the defaults. Without it each VM imports
                          its own.
                        properties:
                          size:
                            description: >-
                              Room for one image, such as 25Gi. Disks of this size or more then share it.
                              Defaults to each disk's own size.
                            pattern: ^[0-9]{1,12}[MGT]i?$
                            type: string
                        type: object
                      infraClusterSecretRef:
                        description: "A Secret with credentials for the cluster that runs KubeVirt: key kubeconfig and, optionally, key namespace. Without it, VMs run in the management cluster."
                        properties:
                          apiVersion:
                            description: Accepted and not used.
                            type: string
                          fieldPath:
                            description: Accepted and not used.
                            type: string
                          kind:
                            description: Accepted and not used.
                            type: string
                          name:
                            description: Name of the object.
                            type: string
                          namespace:
                            description: >-
                              Namespace of the object. Defaults to that of the object which holds this
                              reference.
                            type: string
                          resourceVersion:
                            description: Accepted and not used.
                            type: string
                          uid:
                            description: Accepted and not used.
                            type: string
                        type: object
                        x-kubernetes-map-type: atomic
                      isolation:
                        description: >-
                          Keeps a NetworkPolicy for the VMs, which closes the infra cluster and other
                          tenants in both directions. An empty object gives the defaults. Without it there is
                          no policy.
                        properties:
                          allowOutside:
                            description: Whether the VMs may reach public addresses. Defaults to true.
                            type: boolean
                          closedCIDRs:
                            description: >-
                              Further ranges to close, such as the hosts' or the Pods' if those are public.
                              Private and link-local ranges are closed anyway.
                            items:
                              type: string
                            maxItems: 100
                            type: array
                          egress:
                            description: What else the VMs may reach, even in a closed range.
                            items:
                              description: Addresses or Pods, and ports.
                              properties:
                                cidr:
                                  description: A range such as 192.0.2.0/24.
                                  type: string
                                matchLabels:
                                  additionalProperties:
                                    type: string
                                  description: The Pods' labels. Defaults to every Pod of the namespace.
                                  type: object
                                namespaceName:
                                  description: The Pods' namespace in the infra cluster. Defaults to the VMs' own.
                                  type: string
                                ports:
                                  description: Defaults to all.
                                  items:
                                    description: One port, or several in a row.
                                    properties:
                                      endPort:
                                        description: The last port. Defaults to the first.
                                        format: int32
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      port:
                                        description: The first port.
                                        format: int32
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      protocol:
                                        description: TCP (the default), UDP or SCTP.
                                        pattern: ^(TCP|UDP|SCTP)$
                                        type: string
                                    required:
                                    - port
                                    type: object
                                  maxItems: 100
                                  minItems: 1
                                  type: array
                              type: object
                              x-kubernetes-validations:
                              - message: give either cidr, or namespaceName and matchLabels or one of those
                                rule: has(self.cidr) != (has(self.namespaceName) || has(self.matchLabels))
                            maxItems: 100
                            type: array
                          ingress:
                            description: What else may reach the VMs.
                            items:
                              description: Addresses or Pods, and ports.
                              properties:
                                cidr:
                                  description: A range such as 192.0.2.0/24.
                                  type: string
                                matchLabels:
                                  additionalProperties:
                                    type: string
                                  description: The Pods' labels. Defaults to every Pod of the namespace.
                                  type: object
                                namespaceName:
                                  description: The Pods' namespace in the infra cluster. Defaults to the VMs' own.
                                  type: string
                                ports:
                                  description: Defaults to all.
                                  items:
                                    description: One port, or several in a row.
                                    properties:
                                      endPort:
                                        description: The last port. Defaults to the first.
                                        format: int32
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      port:
                                        description: The first port.
                                        format: int32
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      protocol:
                                        description: TCP (the default), UDP or SCTP.
                                        pattern: ^(TCP|UDP|SCTP)$
                                        type: string
                                    required:
                                    - port
                                    type: object
                                  maxItems: 100
                                  minItems: 1
                                  type: array
                              type: object
                              x-kubernetes-validations:
                              - message: give either cidr, or namespaceName and matchLabels or one of those
                                rule: has(self.cidr) != (has(self.namespaceName) || has(self.matchLabels))
                            maxItems: 100
                            type: array
                          nodePortRange:
                            description: >-
                              The tenant's range of NodePorts, which its load balancers send to. Defaults to
                              30000-32767.
                            pattern: ^[0-9]{1,5}-[0-9]{1,5}$
                            type: string
                        type: object
                      networkKeepsAddresses:
                        description: >-
                          Says that the infra cluster's network gives a VM the same addresses after a
                          restart or a migration. Only then may a control-plane VM be restarted or migrated,
                          since etcd is bound to its address.
                        type: boolean
                      sshKeys:
                        description: >-
                          The key pair of the ssh bootstrap check. By default one is made when a machine
                          first needs it, in the Secret NAME-ssh-keys.
                        properties:
                          configRef:
                            description: Written by the Go provider, and not used.
                            properties:
                              apiVersion:
                                description: Accepted and not used.
                                type: string
                              fieldPath:
                                description: Accepted and not used.
                                type: string
                              kind:
                                description: Accepted and not used.
                                type: string
                              name:
                                description: Name of the object.
                                type: string
                              namespace:
                                description: >-
                                  Namespace of the object. Defaults to that of the object which holds this
                                  reference.
                                type: string
                              resourceVersion:
                                description: Accepted and not used.
                                type: string
                              uid:
                                description: Accepted and not used.
                                type: string
                            type: object
                            x-kubernetes-map-type: atomic
                          dataSecretName:
                            description: Name of a Secret whose key `key` is an unencrypted ECDSA or Ed25519 private key.
                            type: string
                        type: object
                      stopOnVersionMismatch:
                        description: >-
                          Once a Node shows that an image lacks the version of Kubernetes that its
                          Machine asks for, no further VM is made from that pair. Otherwise this is only reported.
                        type: boolean
                    type: object
                required:
                - spec
                type: object
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: spec is immutable; make a new KubevirtClusterTemplate
              rule: self == oldSelf
        title: KubevirtClusterTemplate
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
  name: kubevirtmachines.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtMachine
    listKind: KubevirtMachineList
    plural: kubevirtmachines
    shortNames: []
    singular: kubevirtmachine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels['cluster\.x-k8s\.io/cluster-name']
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      type: string
    - jsonPath: .status.addresses[?(@.type=="InternalIP")].address
      name: Address
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "One tenant node: a KubeVirt VirtualMachine of the same name."
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: The VM to make, and how to tell that it has started.
            properties:
              addressRules:
                description: >-
                  Which of the VM's addresses the Machine and the Node show. The first rule that
                  matches an address gives its type, and one that matches none is left out. With no
                  rules, all are InternalIP.
                items:
                  description: Matches the addresses that fit all that it states.
                  properties:
                    cidr:
                      description: A range of addresses, such as 192.0.2.0/24.
                      type: string
                    network:
                      description: The name of a network in the VM's template.
                      type: string
                    type:
                      description: InternalIP or ExternalIP.
                      enum:
                      - InternalIP
                      - ExternalIP
                      type: string
                  required:
                  - type
                  type: object
                type: array
              cloudInit:
                description: How bootstrap data and network configuration reach the guest.
                properties:
                  networkDataSecretRef:
                    description: "A Secret in this namespace with network configuration under the key networkdata: cloud-init's format for NoCloud, OpenStack's for ConfigDrive. It is copied when the VM is made."
                    properties:
                      name:
                        description: Name of the object.
                        type: string
                    required:
                    - name
                    type: object
                  type:
                    description: >-
                      ConfigDrive or NoCloud. Defaults to the kind of the template's own cloud-init
                      volume, if it has one, and else to ConfigDrive.
                    enum:
                    - ConfigDrive
                    - NoCloud
                    - null
                    type: string
                type: object
              infraClusterSecretRef:
                description: >-
                  A Secret with credentials for the cluster that runs this VM. Defaults to the
                  KubevirtCluster's.
                properties:
                  apiVersion:
                    description: Accepted and not used.
                    type: string
                  fieldPath:
                    description: Accepted and not used.
                    type: string
                  kind:
                    description: Accepted and not used.
                    type: string
                  name:
                    description: Name of the object.
                    type: string
                  namespace:
                    description: >-
                      Namespace of the object. Defaults to that of the object which holds this
                      reference.
                    type: string
                  resourceVersion:
                    description: Accepted and not used.
                    type: string
                  uid:
                    description: Accepted and not used.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
              providerID:
                description: >-
                  Identifies the VM to Cluster API, as kubevirt://NAME. The provider sets it once
                  the VM is up.
                type: string
              staticAddresses:
                description: >-
                  Addresses to claim from Cluster API's IPAM pools and write into the guest's
                  network data.
                items:
                  description: One address of one interface. Dual stack takes two.
                  properties:
                    defaultRoute:
                      description: >-
                        Whether the pool's gateway is the default route. Defaults to true if the VM has
                        no pod network, for the first address of each IP family.
                      type: boolean
                    nameservers:
                      description: Addresses of DNS servers.
                      items:
                        type: string
                      type: array
                    network:
                      description: The name of a secondary network in the VM's template.
                      type: string
                    poolRef:
                      description: The pool to claim the address from.
                      properties:
                        apiGroup:
                          description: API group of the pool.
                          type: string
                        kind:
                          description: Kind of the pool.
                          type: string
                        name:
                          description: Name of the pool.
                          type: string
                      required:
                      - apiGroup
                      - kind
                      - name
                      type: object
                  required:
                  - network
                  - poolRef
                  type: object
                type: array
              virtualMachineBootstrapCheck:
                description: >-
                  What must be true, beyond a running VM, before the machine counts as
                  provisioned. Leaving it out means ssh.
                properties:
                  checkStrategy:
                    default: ssh
                    description: >-
                      With none, a ready VM with an address is enough. With ssh, the provider adds
                      the account capk to a cloud-config, and logs in to see that bootstrap succeeded;
                      that takes a route to the VM.
                    enum:
                    - none
                    - ssh
                    type: string
                type: object
              virtualMachineTemplate:
                description: >-
                  The VirtualMachine. It is created once; later edits here do not reach it, but
                  for a live resize.
                properties:
                  metadata:
                    description: Namespace, labels and annotations of the VirtualMachine.
                    nullable: true
                    properties:
                      annotations:
                        additionalProperties:
                          nullable: true
                          type: string
                        description: Annotations to add.
                        nullable: true
                        type: object
                      labels:
                        additionalProperties:
                          nullable: true
                          type: string
                        description: Labels to add. The provider's ownership labels take precedence.
                        nullable: true
                        type: object
                      namespace:
                        description: >-
                          Namespace in the infra cluster. Defaults to the one that the infra Secret gives
                          or, without such a Secret, to this object's own.
                        nullable: true
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    description: >-
                      A VirtualMachine spec; see `kubectl explain virtualmachine.spec` in the infra
                      cluster, which validates it. The provider adds a cloud-init volume and its own
                      labels, and prefixes the names of dataVolumeTemplates with the machine's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
            type: object
          status:
            description: What the provider last saw.
            properties:
              addresses:
                description: >-
                  The VM's names and IP addresses. The last known ones stay while the VM reports
                  none.
                items:
                  description: One way to address a machine.
                  properties:
                    address:
                      description: The name or IP address.
                      type: string
                    type:
                      description: Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
                      type: string
                  required:
                  - address
                  - type
                  type: object
                type: array
              conditions:
                description: >-
                  Ready, VMProvisioned, BootstrapExecSucceeded, VMLiveMigratable,
                  NodeProviderIDSet, Paused and, only while false, HostEvacuated, MemberSafe, UserDataUpToDate and
                  VersionMatches. Resized is there while Cluster API updates the machine in place.
                  The message of Ready says what is being waited for.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and what to do about it.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: A fixed word for the cause.
                      type: string
                    status:
                      description: "Whether it holds: True, False or Unknown."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect described, such as Ready.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              failureDomain:
                description: The failure domain that the VM was made in.
                type: string
              failureMessage:
                description: >-
                  Set only by the Go provider, and cleared once the machine is ready. See
                  conditions.
                type: string
              failureReason:
                description: >-
                  Set only by the Go provider, and cleared once the machine is ready. See
                  conditions.
                type: string
              initialization:
                description: Tells Cluster API that the machine has come up.
                properties:
                  provisioned:
                    description: True once the infrastructure has been usable. It does not return to false.
                    type: boolean
                type: object
              loadBalancerConfigured:
                description: Accepted and not used.
                type: boolean
              nodeupdated:
                description: True while the tenant's Node carries this machine's provider ID.
                type: boolean
              observedGeneration:
                description: The metadata.generation that this status describes.
                format: int64
                type: integer
              ready:
                default: false
                description: True while the machine is provisioned and its VM is ready.
                type: boolean
              resizeLimits:
                description: How far the VM can grow while it runs. It is absent while the VM does not run.
                properties:
                  memory:
                    description: The most memory, in bytes. It is absent if none can be added.
                    format: int64
                    type: integer
                  obstacle:
                    description: "Why the VM cannot grow at all: NotMigratable, AddressWouldChange or RestartRequired."
                    enum:
                    - NotMigratable
                    - AddressWouldChange
                    - RestartRequired
                    - null
                    type: string
                  sockets:
                    description: The most CPU sockets. It is absent if none can be added.
                    format: int64
                    type: integer
                type: object
            type: object
        title: KubevirtMachine
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
  name: kubevirtmachinetemplates.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtMachineTemplate
    listKind: KubevirtMachineTemplateList
    plural: kubevirtmachinetemplates
    shortNames: []
    singular: kubevirtmachinetemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The pattern from which Cluster API makes KubevirtMachines.
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: >-
              The KubevirtMachines to make. To change it, make a new template and refer to
              that.
            properties:
              template:
                description: Metadata and spec of each KubevirtMachine.
                properties:
                  metadata:
                    description: Labels and annotations of the KubevirtMachine.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations to add.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels to add.
                        type: object
                    type: object
                  spec:
                    description: Spec of the KubevirtMachine.
                    properties:
                      addressRules:
                        description: >-
                          Which of the VM's addresses the Machine and the Node show. The first rule that
                          matches an address gives its type, and one that matches none is left out. With no
                          rules, all are InternalIP.
                        items:
                          description: Matches the addresses that fit all that it states.
                          properties:
                            cidr:
                              description: A range of addresses, such as 192.0.2.0/24.
                              type: string
                            network:
                              description: The name of a network in the VM's template.
                              type: string
                            type:
                              description: InternalIP or ExternalIP.
                              enum:
                              - InternalIP
                              - ExternalIP
                              type: string
                          required:
                          - type
                          type: object
                        type: array
                      cloudInit:
                        description: How bootstrap data and network configuration reach the guest.
                        properties:
                          networkDataSecretRef:
                            description: "A Secret in this namespace with network configuration under the key networkdata: cloud-init's format for NoCloud, OpenStack's for ConfigDrive. It is copied when the VM is made."
                            properties:
                              name:
                                description: Name of the object.
                                type: string
                            required:
                            - name
                            type: object
                          type:
                            description: >-
                              ConfigDrive or NoCloud. Defaults to the kind of the template's own cloud-init
                              volume, if it has one, and else to ConfigDrive.
                            enum:
                            - ConfigDrive
                            - NoCloud
                            - null
                            type: string
                        type: object
                      infraClusterSecretRef:
                        description: >-
                          A Secret with credentials for the cluster that runs this VM. Defaults to the
                          KubevirtCluster's.
                        properties:
                          apiVersion:
                            description: Accepted and not used.
                            type: string
                          fieldPath:
                            description: Accepted and not used.
                            type: string
                          kind:
                            description: Accepted and not used.
                            type: string
                          name:
                            description: Name of the object.
                            type: string
                          namespace:
                            description: >-
                              Namespace of the object. Defaults to that of the object which holds this
                              reference.
                            type: string
                          resourceVersion:
                            description: Accepted and not used.
                            type: string
                          uid:
                            description: Accepted and not used.
                            type: string
                        type: object
                        x-kubernetes-map-type: atomic
                      providerID:
                        description: >-
                          Identifies the VM to Cluster API, as kubevirt://NAME. The provider sets it once
                          the VM is up.
                        type: string
                      staticAddresses:
                        description: >-
                          Addresses to claim from Cluster API's IPAM pools and write into the guest's
                          network data.
                        items:
                          description: One address of one interface. Dual stack takes two.
                          properties:
                            defaultRoute:
                              description: >-
                                Whether the pool's gateway is the default route. Defaults to true if the VM has
                                no pod network, for the first address of each IP family.
                              type: boolean
                            nameservers:
                              description: Addresses of DNS servers.
                              items:
                                type: string
                              type: array
                            network:
                              description: The name of a secondary network in the VM's template.
                              type: string
                            poolRef:
                              description: The pool to claim the address from.
                              properties:
                                apiGroup:
                                  description: API group of the pool.
                                  type: string
                                kind:
                                  description: Kind of the pool.
                                  type: string
                                name:
                                  description: Name of the pool.
                                  type: string
                              required:
                              - apiGroup
                              - kind
                              - name
                              type: object
                          required:
                          - network
                          - poolRef
                          type: object
                        type: array
                      virtualMachineBootstrapCheck:
                        description: >-
                          What must be true, beyond a running VM, before the machine counts as
                          provisioned. Leaving it out means ssh.
                        properties:
                          checkStrategy:
                            default: ssh
                            description: >-
                              With none, a ready VM with an address is enough. With ssh, the provider adds
                              the account capk to a cloud-config, and logs in to see that bootstrap succeeded;
                              that takes a route to the VM.
                            enum:
                            - none
                            - ssh
                            type: string
                        type: object
                      virtualMachineTemplate:
                        description: >-
                          The VirtualMachine. It is created once; later edits here do not reach it, but
                          for a live resize.
                        properties:
                          metadata:
                            description: Namespace, labels and annotations of the VirtualMachine.
                            nullable: true
                            properties:
                              annotations:
                                additionalProperties:
                                  nullable: true
                                  type: string
                                description: Annotations to add.
                                nullable: true
                                type: object
                              labels:
                                additionalProperties:
                                  nullable: true
                                  type: string
                                description: Labels to add. The provider's ownership labels take precedence.
                                nullable: true
                                type: object
                              namespace:
                                description: >-
                                  Namespace in the infra cluster. Defaults to the one that the infra Secret gives
                                  or, without such a Secret, to this object's own.
                                nullable: true
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            description: >-
                              A VirtualMachine spec; see `kubectl explain virtualmachine.spec` in the infra
                              cluster, which validates it. The provider adds a cloud-init volume and its own
                              labels, and prefixes the names of dataVolumeTemplates with the machine's.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                    type: object
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            description: What a machine made from the template would offer.
            properties:
              capacity:
                additionalProperties:
                  x-kubernetes-int-or-string: true
                description: >-
                  The CPUs, memory and GPUs of one machine, so that an autoscaler can scale from
                  zero.
                type: object
              conditions:
                description: >-
                  VMAccepted, which tells of a dry run in the infra cluster, and CapacityKnown.
                  While that is not true, the last known capacity stays.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and what to do about it.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: A fixed word for the cause.
                      type: string
                    status:
                      description: "Whether it holds: True, False or Unknown."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect described, such as Ready.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              nodeInfo:
                description: What its Node would report.
                properties:
                  architecture:
                    description: >-
                      The VM's architecture, else the one in its node selector, else the provider's
                      own.
                    type: string
                  operatingSystem:
                    description: windows if the name of the VM's preference begins so, and else linux.
                    type: string
                type: object
              observedGeneration:
                description: The metadata.generation that this status describes.
                format: int64
                type: integer
            type: object
        title: KubevirtMachineTemplate
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
  name: kubevirtremediations.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtRemediation
    listKind: KubevirtRemediationList
    plural: kubevirtremediations
    shortNames: []
    singular: kubevirtremediation
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels['cluster\.x-k8s\.io/cluster-name']
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      type: string
    - jsonPath: .status.retryCount
      name: Restarts
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineHealthCheck's request to mend the Machine of the same name. It deletes
          this once that is healthy.
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: How often to restart the VM before the Machine is handed back to be replaced.
            properties:
              retryLimit:
                description: How many restarts to try. Defaults to 1.
                format: uint32
                maximum: 2147483647
                minimum: 0
                type: integer
              timeoutSeconds:
                description: How long each restart has to make the Machine healthy. Defaults to 300.
                format: uint32
                maximum: 2147483647
                minimum: 0
                type: integer
            type: object
          status:
            description: What has been tried.
            properties:
              conditions:
                description: Ready, which is true once the Machine has been handed back, and Paused.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and what to do about it.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: A fixed word for the cause.
                      type: string
                    status:
                      description: "Whether it holds: True, False or Unknown."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect described, such as Ready.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              lastRemediated:
                description: When the last one began.
                format: date-time
                type: string
              restartedInstanceUID:
                description: The UID of the VirtualMachineInstance that the last one ended.
                type: string
              retryCount:
                description: Restarts so far.
                format: uint32
                maximum: 2147483647
                minimum: 0
                type: integer
            type: object
        title: KubevirtRemediation
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta2: v1alpha1
    clusterctl.cluster.x-k8s.io/move: ""
  name: kubevirtremediationtemplates.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: KubevirtRemediationTemplate
    listKind: KubevirtRemediationTemplateList
    plural: kubevirtremediationtemplates
    shortNames: []
    singular: kubevirtremediationtemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Name this in a MachineHealthCheck's remediation.templateRef to have unhealthy
          VMs restarted first.
        properties:
          apiVersion:
            description: API group and version.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: The KubevirtRemediations to make.
            properties:
              template:
                description: Each KubevirtRemediation.
                properties:
                  spec:
                    description: Spec of the KubevirtRemediation.
                    properties:
                      retryLimit:
                        description: How many restarts to try. Defaults to 1.
                        format: uint32
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      timeoutSeconds:
                        description: How long each restart has to make the Machine healthy. Defaults to 300.
                        format: uint32
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                    type: object
                required:
                - spec
                type: object
            required:
            - template
            type: object
        title: KubevirtRemediationTemplate
        type: object
    served: true
    storage: true
