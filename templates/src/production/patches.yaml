apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt-production
spec:
  patches:
  - name: cluster
    definitions:
    - selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: KubevirtClusterTemplate
        matchResources: {infrastructureCluster: true}
      jsonPatches:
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

  # The control plane and the workers get the same guest settings, at different paths.
  # The network file is for a restarted VM, whose new MAC address cloud-init's own file does not match.
  # The udev rules bring hot-plugged CPUs and memory online. A kubelet counts them only when it starts, and refuses
  # to start with a saved state that has other counts. Each event restarts the unit, so its sleep waits for the last.
  - name: nodes
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/files
        valueFrom: &files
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
        valueFrom: &commands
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
    - selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass: {names: [worker]}
      jsonPatches:
      - {op: add, path: /spec/template/spec/files, valueFrom: *files}
      - {op: add, path: /spec/template/spec/preKubeadmCommands, valueFrom: *commands}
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

  # A list of users may not be empty.
  - name: ssh
    enabledIf: '{{ if .sshKeys }}true{{ end }}'
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
      - op: add
        path: /spec/template/spec/kubeadmConfigSpec/users
        valueFrom: &users
          template: |
            - name: ops
              sudo: ALL=(ALL) NOPASSWD:ALL
              shell: /bin/bash
              sshAuthorizedKeys:
              {{- range .sshKeys }}
              # Cluster API writes a key into YAML unquoted, so its comment is left out.
              - {{ regexFind "^[^ ]+ [A-Za-z0-9+/=]+" . | toJson }}
              {{- end }}
    - selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass: {names: [worker]}
      jsonPatches:
      - {op: add, path: /spec/template/spec/users, valueFrom: *users}

  - name: oidc
    enabledIf: '{{ if .oidc }}true{{ end }}'
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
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

  - name: rollout
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
      - op: add
        path: /spec/template/spec/rollout
        valueFrom:
          template: |
            strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: {{ if .noSpareMember }}0{{ else }}1{{ end }}}}
