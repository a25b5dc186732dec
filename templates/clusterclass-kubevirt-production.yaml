apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: kubevirt-production
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
          - name: cloud-provider
            value: external
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt-production
spec:
  controlPlane:
    deletion:
      nodeVolumeDetachTimeoutSeconds: 600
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
        name: kubevirt-production
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: kubevirt-production
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
      kind: KubevirtClusterTemplate
      name: kubevirt-production
  patches:
  - definitions:
    - jsonPatches:
      - op: replace
        path: /spec/template/spec
        valueFrom:
          template: |
            {{- $closed := dict "allowedAnnotations" (list) "allowLoadBalancerIP" false "maxMirrors" 20 "maxPorts" 100 -}}
            controlPlaneServiceTemplate: {spec: {type: LoadBalancer}}
            stopOnVersionMismatch: true
            networkKeepsAddresses: {{ eq (toJson .networkKeepsAddresses) "true" }}
            {{- $isolation := deepCopy .isolation }}
            {{- with .registryCIDR }}
            {{- $_ := set $isolation "egress" (append (default (list) $isolation.egress) (dict "cidr" .)) }}
            {{- end }}
            isolation: {{ toJson $isolation }}
            {{- if .imageCache.enabled }}
            imageCache: {size: {{ toJson .imageCache.size }}}
            {{- end }}
            csiVolumes: {deletionPolicy: {{ .volumeDeletionPolicy }}}
            {{- with .infraSecretName }}
            infraClusterSecretRef: {name: {{ toJson . }}}
            {{- end }}
            addons:
              cloudController: {{ mergeOverwrite (dict "loadBalancer" $closed) (default (dict) .cloudConfig) | toJson }}
              storage: {storageClasses: {{ toJson .tenantStorageClasses }}}
              {{- if .networkPlugin.enabled }}
              network: {{ omit .networkPlugin "enabled" | toJson }}
              {{- end }}
              {{- with .autoscalerVersion }}
              autoscaler: {version: {{ toJson . }}}
              {{- end }}
      selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtClusterTemplate
        matchResources:
          infrastructureCluster: true
    name: cluster
  - definitions:
    - jsonPatches:
      - op: replace
        path: /spec/template/spec
        valueFrom:
          template: |
            {{- $pool := .builtin.machineDeployment -}}
            {{- $rolling := list .image .imageImport .cpus .memory .instancetype .diskSize .storageClassName .secondaryNetwork
                  .sshKeys .registryMirror .proxy .trustedCA .preKubeadmCommands .networkKeepsAddresses (and (not $pool) .oidc) -}}
            virtualMachineBootstrapCheck: {checkStrategy: none}
            {{- with .secondaryNetwork }}{{ with .addressPool }}
            staticAddresses: [{network: secondary, poolRef: {{ toJson . }}}]
            {{- end }}{{ end }}
            virtualMachineTemplate:
              spec:
                runStrategy: Always
                {{- with .instancetype }}
                instancetype: {kind: VirtualMachineClusterInstancetype, name: {{ toJson . }}}
                {{- end }}
                dataVolumeTemplates:
                - metadata: {name: root}
                  spec:
                    {{- /* CDI refuses a tag beside a digest. */}}
                    {{- $image := regexReplaceAll ":[^:/]+@" .image "@" }}
                    source: {registry: {{ merge (dict "url" (print "docker://" $image)) (default (dict) .imageImport) | toJson }}}
                    storage:
                      resources: {requests: {storage: {{ toJson .diskSize }}}}
                      {{- with .storageClassName }}
                      storageClassName: {{ toJson . }}
                      {{- end }}
                      {{- if .networkKeepsAddresses }}
                      accessModes: [ReadWriteMany]
                      {{- end }}
                template:
                  metadata:
                    labels:
                      capk.cluster.x-k8s.io/revision: {{ toJson $rolling | sha256sum | trunc 16 | toJson }}
                    {{- if .networkKeepsAddresses }}
                    annotations: {kubevirt.io/allow-pod-bridge-network-live-migration: ""}
                    {{- end }}
                  spec:
                    evictionStrategy: External
                    affinity:
                      podAntiAffinity:
                        {{- $apart := `topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {kubevirt.io: virt-launcher}}` }}
                        {{- $role := `cluster.x-k8s.io/cluster-name, cluster.x-k8s.io/role` }}
                        {{- if and .separateHosts (not $pool) }}
                        requiredDuringSchedulingIgnoredDuringExecution:
                        - { {{ $apart }}, matchLabelKeys: [{{ $role }}]}
                        {{- end }}
                        preferredDuringSchedulingIgnoredDuringExecution:
                        - {weight: 50, podAffinityTerm: { {{ $apart }}, matchLabelKeys: [{{ $role }}]}}
                        # With no spare host, a new VM had better stand beside one that the roll will remove.
                        - {weight: 100, podAffinityTerm: { {{ $apart }}, matchLabelKeys: [{{ $role }}, capk.cluster.x-k8s.io/revision]}}
                    domain:
                      {{- if not .instancetype }}
                      cpu: {sockets: {{ .cpus }}}
                      memory: {guest: {{ toJson .memory }}}
                      {{- end }}
                      devices:
                        networkInterfaceMultiqueue: true
                        disks: [{name: root, disk: {bus: virtio}}]
                        interfaces:
                        - {name: default, bridge: {}}
                        {{- if .secondaryNetwork }}
                        - {name: secondary, bridge: {}}
                        {{- end }}
                        {{- if and $pool .gpus }}
                        gpus:
                        {{- range $index, $device := .gpus }}
                        - {name: gpu-{{ $index }}, deviceName: {{ toJson $device }}}
                        {{- end }}
                        {{- end }}
                    networks:
                    - {name: default, pod: {}}
                    {{- with .secondaryNetwork }}
                    - {name: secondary, multus: {networkName: {{ toJson .name }}}}
                    {{- end }}
                    volumes: [{name: root, dataVolume: {name: root}}]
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
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files
        valueFrom:
          template: |
            - {path: /etc/modules-load.d/capkv.conf, content: "br_netfilter\n"}
            - {path: /etc/systemd/network/99-first-interface.network, content: "[Match]\nName=enp1s0 eth0\n[Network]\nDHCP=yes\n"}
            - path: /etc/udev/rules.d/80-capkv-resize.rules
              content: |
                ACTION=="add", SUBSYSTEM=="cpu|memory", ATTR{online}=="0", ATTR{online}="1"
                ACTION=="add", SUBSYSTEM=="cpu|memory", RUN+="/bin/systemctl --no-block restart capkv-resize.service"
            - path: /etc/systemd/system/capkv-resize.service
              content: |
                [Unit]
                StartLimitIntervalSec=0
                [Service]
                Type=oneshot
                ExecStart=/bin/sleep 3
                ExecStart=/bin/rm -f /var/lib/kubelet/cpu_manager_state /var/lib/kubelet/memory_manager_state
                ExecStart=/bin/systemctl --no-block try-restart kubelet.service
            {{- with .trustedCA }}
            - {path: /usr/local/share/ca-certificates/capkv.crt, encoding: base64, content: {{ replace "\r" "" . | trim | b64enc | toJson }}}
            {{- end }}
            {{- with .registryMirror }}
            - path: /etc/containerd/certs.d/_default/hosts.toml
              content: {{ printf "[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n" . | toJson }}
            {{- end }}
            {{- with .proxy }}
            {{- $direct := concat (list "localhost" "127.0.0.1") (default (list) .noProxy) | join "," }}
            {{- $variables := printf "%q %q %q" (print "HTTP_PROXY=" .url) (print "HTTPS_PROXY=" .url) (print "NO_PROXY=" $direct) }}
            - path: /etc/systemd/system/containerd.service.d/proxy.conf
              permissions: "0600"
              content: {{ printf "[Service]\nEnvironment=%s\n" (replace "%" "%%" $variables) | toJson }}
            {{- end }}
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/preKubeadmCommands
        valueFrom:
          template: |
            - test -d /proc/sys/net/bridge || modprobe br_netfilter
            {{- if .trustedCA }}
            - update-ca-certificates
            {{- end }}
            {{- if or .trustedCA .proxy }}
            - systemctl daemon-reload && systemctl try-restart containerd
            {{- end }}
            {{- range .preKubeadmCommands }}
            - {{ toJson . }}
            {{- end }}
      selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
    - jsonPatches:
      - op: add
        path: /spec/template/spec/files
        valueFrom:
          template: |
            - {path: /etc/modules-load.d/capkv.conf, content: "br_netfilter\n"}
            - {path: /etc/systemd/network/99-first-interface.network, content: "[Match]\nName=enp1s0 eth0\n[Network]\nDHCP=yes\n"}
            - path: /etc/udev/rules.d/80-capkv-resize.rules
              content: |
                ACTION=="add", SUBSYSTEM=="cpu|memory", ATTR{online}=="0", ATTR{online}="1"
                ACTION=="add", SUBSYSTEM=="cpu|memory", RUN+="/bin/systemctl --no-block restart capkv-resize.service"
            - path: /etc/systemd/system/capkv-resize.service
              content: |
                [Unit]
                StartLimitIntervalSec=0
                [Service]
                Type=oneshot
                ExecStart=/bin/sleep 3
                ExecStart=/bin/rm -f /var/lib/kubelet/cpu_manager_state /var/lib/kubelet/memory_manager_state
                ExecStart=/bin/systemctl --no-block try-restart kubelet.service
            {{- with .trustedCA }}
            - {path: /usr/local/share/ca-certificates/capkv.crt, encoding: base64, content: {{ replace "\r" "" . | trim | b64enc | toJson }}}
            {{- end }}
            {{- with .registryMirror }}
            - path: /etc/containerd/certs.d/_default/hosts.toml
              content: {{ printf "[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n" . | toJson }}
            {{- end }}
            {{- with .proxy }}
            {{- $direct := concat (list "localhost" "127.0.0.1") (default (list) .noProxy) | join "," }}
            {{- $variables := printf "%q %q %q" (print "HTTP_PROXY=" .url) (print "HTTPS_PROXY=" .url) (print "NO_PROXY=" $direct) }}
            - path: /etc/systemd/system/containerd.service.d/proxy.conf
              permissions: "0600"
              content: {{ printf "[Service]\nEnvironment=%s\n" (replace "%" "%%" $variables) | toJson }}
            {{- end }}
      - op: add
        path: /spec/template/spec/preKubeadmCommands
        valueFrom:
          template: |
            - test -d /proc/sys/net/bridge || modprobe br_netfilter
            {{- if .trustedCA }}
            - update-ca-certificates
            {{- end }}
            {{- if or .trustedCA .proxy }}
            - systemctl daemon-reload && systemctl try-restart containerd
            {{- end }}
            {{- range .preKubeadmCommands }}
            - {{ toJson . }}
            {{- end }}
      - op: replace
        path: /spec/template/spec/joinConfiguration/nodeRegistration
        valueFrom:
          template: |
            kubeletExtraArgs:
            - {name: cloud-provider, value: external}
            {{- with .nodeLabels }}
            {{- $pairs := list }}
            {{- range $key, $value := . }}{{ $pairs = append $pairs (print $key "=" $value) }}{{ end }}
            - {name: node-labels, value: {{ join "," $pairs | toJson }}}
            {{- end }}
            {{- with .nodeTaints }}
            taints: {{ toJson . }}
            {{- end }}
      selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass:
            names:
            - worker
    name: nodes
  - definitions:
    - jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/users
        valueFrom:
          template: |
            - name: ops
              sudo: ALL=(ALL) NOPASSWD:ALL
              shell: /bin/bash
              sshAuthorizedKeys:
              {{- range .sshKeys }}
              # Cluster API writes a key into YAML unquoted, so its comment is left out.
              - {{ regexFind "^[^ ]+ [A-Za-z0-9+/=]+" . | toJson }}
              {{- end }}
      selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
    - jsonPatches:
      - op: add
        path: /spec/template/spec/users
        valueFrom:
          template: |
            - name: ops
              sudo: ALL=(ALL) NOPASSWD:ALL
              shell: /bin/bash
              sshAuthorizedKeys:
              {{- range .sshKeys }}
              # Cluster API writes a key into YAML unquoted, so its comment is left out.
              - {{ regexFind "^[^ ]+ [A-Za-z0-9+/=]+" . | toJson }}
              {{- end }}
      selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass:
            names:
            - worker
    enabledIf: '{{ if .sshKeys }}true{{ end }}'
    name: ssh
  - definitions:
    - jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration
        valueFrom:
          template: |
            apiServer:
              extraArgs:
              - {name: oidc-issuer-url, value: {{ toJson .oidc.issuerURL }}}
              - {name: oidc-client-id, value: {{ toJson .oidc.clientID }}}
              - {name: oidc-username-claim, value: {{ toJson .oidc.usernameClaim }}}
              - {name: oidc-groups-claim, value: {{ toJson .oidc.groupsClaim }}}
              # Otherwise the issuer could name Kubernetes' own groups.
              - {name: oidc-groups-prefix, value: "oidc:"}
      selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
    enabledIf: '{{ if .oidc }}true{{ end }}'
    name: oidc
  - definitions:
    - jsonPatches:
      - op: add
        path: /spec/template/spec/rollout
        valueFrom:
          template: |
            strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: {{ if .noSpareMember }}0{{ else }}1{{ end }}}}
      selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources:
          controlPlane: true
    name: rollout
  variables:
  - name: image
    required: true
    schema:
      openAPIV3Schema:
        description: The container disk that nodes boot from.
        minLength: 1
        type: string
  - name: imageImport
    required: false
    schema:
      openAPIV3Schema:
        description: For CDI's import of that image. Each names an object in the infra
          namespace.
        properties:
          certConfigMap:
            description: A ConfigMap with the registry's authority.
            minLength: 1
            type: string
          secretRef:
            description: A Secret with accessKeyId and secretKey.
            minLength: 1
            type: string
        type: object
  - name: cpus
    required: true
    schema:
      openAPIV3Schema:
        default: 2
        description: A control plane needs 2.
        minimum: 1
        type: integer
  - name: memory
    required: true
    schema:
      openAPIV3Schema:
        default: 4Gi
        pattern: ^[0-9]+(\.[0-9]+)?[MGT]i?$
        type: string
  - name: instancetype
    required: false
    schema:
      openAPIV3Schema:
        description: A VirtualMachineClusterInstancetype, in place of cpus and memory.
        type: string
  - name: diskSize
    required: true
    schema:
      openAPIV3Schema:
        default: 40Gi
        pattern: ^[0-9]+[MGT]i?$
        type: string
  - name: storageClassName
    required: false
    schema:
      openAPIV3Schema:
        description: The infra class of the disk. Empty means the default class.
        type: string
  - name: gpus
    required: false
    schema:
      openAPIV3Schema:
        description: For workers, KubeVirt's deviceName of each GPU.
        items:
          minLength: 1
          type: string
        type: array
  - name: nodeLabels
    required: false
    schema:
      openAPIV3Schema:
        additionalProperties:
          pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?)?$
          type: string
        description: For workers. A kubelet may give itself few labels of Kubernetes'
          own domains.
        type: object
  - name: nodeTaints
    required: false
    schema:
      openAPIV3Schema:
        description: For workers.
        items:
          properties:
            effect:
              enum:
              - NoSchedule
              - PreferNoSchedule
              - NoExecute
              type: string
            key:
              minLength: 1
              type: string
            value:
              type: string
          required:
          - key
          - effect
          type: object
        type: array
  - name: secondaryNetwork
    required: false
    schema:
      openAPIV3Schema:
        properties:
          addressPool:
            description: An IPAM pool. Without one the guest must find its own address
              there.
            properties:
              apiGroup:
                type: string
              kind:
                type: string
              name:
                type: string
            required:
            - apiGroup
            - kind
            - name
            type: object
          name:
            description: A NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME.
            minLength: 1
            type: string
        required:
        - name
        type: object
  - name: sshKeys
    required: false
    schema:
      openAPIV3Schema:
        description: Public keys for the account ops, which may use sudo.
        items:
          pattern: ^[a-z][a-z0-9@.-]+ AAAA[^\r\n]+\r?\n?$
          type: string
        type: array
  - name: registryMirror
    required: false
    schema:
      openAPIV3Schema:
        description: A registry that nodes ask first for every image.
        pattern: ^https?://[!-~]+$
        type: string
  - name: proxy
    required: false
    schema:
      openAPIV3Schema:
        description: For the nodes' pulls of images.
        properties:
          noProxy:
            items:
              pattern: ^[!-~]+$
              type: string
            type: array
          url:
            pattern: ^https?://[!-~]+$
            type: string
        required:
        - url
        type: object
  - name: trustedCA
    required: false
    schema:
      openAPIV3Schema:
        description: Authorities that the nodes trust too, as PEM.
        pattern: BEGIN CERTIFICATE
        type: string
  - name: preKubeadmCommands
    required: false
    schema:
      openAPIV3Schema:
        description: Shell commands to run on a node before it joins.
        items:
          minLength: 1
          type: string
        type: array
  - name: oidc
    required: false
    schema:
      openAPIV3Schema:
        properties:
          clientID:
            minLength: 1
            type: string
          groupsClaim:
            default: groups
            minLength: 1
            type: string
          issuerURL:
            pattern: ^https://
            type: string
          usernameClaim:
            default: email
            minLength: 1
            type: string
        required:
        - issuerURL
        - clientID
        type: object
  - name: separateHosts
    required: false
    schema:
      openAPIV3Schema:
        description: A control-plane VM waits rather than share a host with another.
          A roll then needs one host more than there are members.
        type: boolean
  - name: noSpareMember
    required: false
    schema:
      openAPIV3Schema:
        description: A rollout adds no member first. A live resize then replaces none,
          but a roll runs one short. It takes three members.
        type: boolean
  - name: networkKeepsAddresses
    required: false
    schema:
      openAPIV3Schema:
        description: The infra network keeps a VM's address on any host. VMs then
          migrate, and their disks must be ReadWriteMany.
        type: boolean
  - name: networkPlugin
    required: true
    schema:
      openAPIV3Schema:
        default: {}
        description: As a KubevirtCluster's addons.network.
        properties:
          enabled:
            default: true
            type: boolean
          image:
            minLength: 1
            type: string
          mtu:
            maximum: 65535
            minimum: 576
            type: integer
          port:
            maximum: 65535
            minimum: 1
            type: integer
        type: object
  - name: isolation
    required: true
    schema:
      openAPIV3Schema:
        default: {}
        description: As a KubevirtCluster's.
        type: object
        x-kubernetes-preserve-unknown-fields: true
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
        default:
        - default: true
          name: kubevirt
        description: The CSI driver's storageClasses.
        items:
          type: object
          x-kubernetes-preserve-unknown-fields: true
        type: array
  - name: volumeDeletionPolicy
    required: true
    schema:
      openAPIV3Schema:
        default: Retain
        description: What becomes of the tenant's volumes when the cluster is deleted.
        enum:
        - Retain
        - Delete
        type: string
  - name: imageCache
    required: true
    schema:
      openAPIV3Schema:
        default: {}
        properties:
          enabled:
            default: true
            description: Turn it off where a volume is on one host, whose loss would
              stop all clones.
            type: boolean
          size:
            default: 25Gi
            description: Room for one image.
            pattern: ^[0-9]+[MGT]i?$
            type: string
        type: object
  - name: registryCIDR
    required: false
    schema:
      openAPIV3Schema:
        description: A private range that the nodes may reach, for their registry
          or proxy.
        type: string
  - name: autoscalerVersion
    required: false
    schema:
      openAPIV3Schema:
        description: Runs this release of Cluster Autoscaler.
        pattern: ^v[0-9]+\.[0-9]+\.[0-9]+$
        type: string
  - name: infraSecretName
    required: false
    schema:
      openAPIV3Schema:
        description: A Secret with credentials for a separate infra cluster.
        type: string
  workers:
    machineDeployments:
    - bootstrap:
        templateRef:
          apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
          kind: KubeadmConfigTemplate
          name: kubevirt-production
      class: worker
      deletion:
        nodeVolumeDetachTimeoutSeconds: 600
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
            unhealthyLessThanOrEqualTo: 50%
      infrastructure:
        templateRef:
          apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
          kind: KubevirtMachineTemplate
          name: kubevirt-production
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: kubevirt-production
spec:
  template:
    spec:
      kubeadmConfigSpec:
        initConfiguration:
          nodeRegistration:
            kubeletExtraArgs:
            - name: cloud-provider
              value: external
        joinConfiguration:
          nodeRegistration:
            kubeletExtraArgs:
            - name: cloud-provider
              value: external
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtClusterTemplate
metadata:
  name: kubevirt-production
spec:
  template:
    spec:
      controlPlaneServiceTemplate:
        spec:
          type: LoadBalancer
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: kubevirt-production
spec:
  template:
    spec:
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              domain:
                devices: {}
                memory:
                  guest: 4Gi
