apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
rules:
- apiGroups:
  - kubevirt.io
  resources:
  - virtualmachines
  - virtualmachineinstances
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices/restricted
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - endpoints
  verbs:
  - get
  - delete
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
rules:
- apiGroups:
  - cdi.kubevirt.io
  resources:
  - datavolumes
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - snapshot.storage.k8s.io
  resources:
  - volumesnapshots
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - kubevirt.io
  resources:
  - virtualmachines
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - kubevirt.io
  resources:
  - virtualmachineinstances
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - subresources.kubevirt.io
  resources:
  - virtualmachines/addvolume
  - virtualmachines/removevolume
  - virtualmachineinstances/removevolume
  verbs:
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ${CLUSTER_NAME}-ccm
subjects:
- kind: ServiceAccount
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ${CLUSTER_NAME}-csi
subjects:
- kind: ServiceAccount
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
---
apiVersion: v1
data:
  cloud-config: |
    instancesV2:
      # Zones need the right to get the infra cluster's Nodes, which a Role cannot give.
      zoneAndRegionEnabled: false
kind: ConfigMap
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
---
apiVersion: v1
data:
  config: |-
    storageClasses:
    - name: kubevirt
      default: true
      infraStorageClassName: ${TENANT_STORAGE_CLASS_NAME:=null} # null is the infra cluster's default
      infraSnapshotClassName: ${TENANT_SNAPSHOT_CLASS_NAME:=null} # and so it is here
kind: ConfigMap
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
---
apiVersion: v1
data:
  node.yaml: |
    apiVersion: v1
    kind: ServiceAccount
    metadata:
      name: capkv-csi
      namespace: kube-system
    ---
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata:
      name: capkv-csi
    rules:
    - apiGroups:
      - ""
      resources:
      - nodes
      verbs:
      - get
    ---
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata:
      name: capkv-csi
    roleRef:
      apiGroup: rbac.authorization.k8s.io
      kind: ClusterRole
      name: capkv-csi
    subjects:
    - kind: ServiceAccount
      name: capkv-csi
      namespace: kube-system
    ---
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      name: capkv-csi
      namespace: kube-system
    spec:
      selector:
        matchLabels:
          app.kubernetes.io/name: capkv-csi-node
      template:
        metadata:
          labels:
            app.kubernetes.io/name: capkv-csi-node
        spec:
          containers:
          - args:
            - --run-controller-service=false
            - --node-name=$(NODE_NAME)
            - --endpoint=unix:/var/lib/kubelet/plugins/csi.kubevirt.io/csi.sock
            - --topology
            - --health-addr=:10300
            env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            image: "${CAPKV_CSI_IMAGE:=localhost/capkv:dev-csi}"
            livenessProbe:
              httpGet:
                path: /healthz
                port: health
              timeoutSeconds: 5
            name: driver
            ports:
            - containerPort: 10300
              name: health
            readinessProbe:
              httpGet:
                path: /readyz
                port: health
            resources:
              limits:
                memory: 512Mi
              requests:
                cpu: 5m
                memory: 16Mi
            securityContext:
              privileged: true
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - mountPath: /var/lib/kubelet
              mountPropagation: Bidirectional
              name: kubelet
            - mountPath: /dev
              name: dev
            - mountPath: /sys
              name: sys
          - args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.kubevirt.io/csi.sock
            image: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
            name: registrar
            resources:
              limits:
                memory: 128Mi
              requests:
                cpu: 1m
                memory: 16Mi
            securityContext:
              privileged: true
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - mountPath: /csi
              name: socket
            - mountPath: /registration
              name: registry
          priorityClassName: system-node-critical
          serviceAccountName: capkv-csi
          tolerations:
          - operator: Exists
          volumes:
          - hostPath:
              path: /var/lib/kubelet/plugins/csi.kubevirt.io
              type: DirectoryOrCreate
            name: socket
          - hostPath:
              path: /var/lib/kubelet/plugins_registry
              type: Directory
            name: registry
          - hostPath:
              path: /var/lib/kubelet
              type: Directory
            name: kubelet
          - hostPath:
              path: /dev
              type: Directory
            name: dev
          - hostPath:
              path: /sys
              type: Directory
            name: sys
    ---
    apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata:
      name: csi.kubevirt.io
    spec:
      attachRequired: true
      fsGroupPolicy: ReadWriteOnceWithFSType
      podInfoOnMount: true
kind: ConfigMap
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi-node
  namespace: "${NAMESPACE}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
  namespace: "${NAMESPACE}"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-ccm
      capk.cluster.x-k8s.io/template-kind: extra-resource
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-ccm
        capk.cluster.x-k8s.io/template-kind: extra-resource
        cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
    spec:
      containers:
      - args:
        - --cluster-name=${CLUSTER_NAME}
        - --cloud-config=/etc/capkv/cloud-config
        - --kubeconfig=/etc/tenant/value
        - --insecure-diagnostics
        command:
        - /bin/capkv-ccm
        env:
        - name: CAPKV_MEMORY_LIMIT
          valueFrom:
            resourceFieldRef:
              resource: limits.memory
        image: "${CAPKV_IMAGE:=localhost/capkv:dev}"
        livenessProbe:
          httpGet:
            path: /healthz
            port: health
            scheme: HTTPS
          timeoutSeconds: 5
        name: ccm
        ports:
        - containerPort: 10258
          name: health
        readinessProbe:
          httpGet:
            path: /readyz
            port: health
            scheme: HTTPS
          periodSeconds: 5
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 10m
            memory: 32Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /etc/capkv
          name: cloud-config
          readOnly: true
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: ${CLUSTER_NAME}-ccm
      volumes:
      - name: kubeconfig
        secret:
          secretName: ${CLUSTER_NAME}-kubeconfig
      - configMap:
          name: ${CLUSTER_NAME}-ccm
        name: cloud-config
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-csi
      capk.cluster.x-k8s.io/template-kind: extra-resource
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-csi
        capk.cluster.x-k8s.io/template-kind: extra-resource
        cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --infra-cluster-labels=cluster.x-k8s.io/cluster-name=${CLUSTER_NAME}
        - --tenant-cluster-kubeconfig=/etc/tenant/value
        - --config=/etc/capkv/config
        - --run-node-service=false
        - --topology
        - --health-addr=:10301
        command:
        - /bin/capkv-csi
        env:
        - name: CAPKV_MEMORY_LIMIT
          valueFrom:
            resourceFieldRef:
              resource: limits.memory
        image: "${CAPKV_IMAGE:=localhost/capkv:dev}"
        livenessProbe:
          httpGet:
            path: /healthz
            port: health
          timeoutSeconds: 5
        name: driver
        ports:
        - containerPort: 10301
          name: health
        readinessProbe:
          httpGet:
            path: /readyz
            port: health
          periodSeconds: 5
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 5m
            memory: 16Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /csi
          name: socket
        - mountPath: /etc/capkv
          name: config
          readOnly: true
        - mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          name: account
          readOnly: true
      - args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        - --default-fstype=ext4
        - --strict-topology
        image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
        name: provisioner
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 5m
            memory: 24Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /csi
          name: socket
      - args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        - --worker-threads=50
        image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
        name: attacher
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 5m
            memory: 24Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /csi
          name: socket
      - args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        - --handle-volume-inuse-error=false
        image: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
        name: resizer
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 5m
            memory: 24Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /csi
          name: socket
      - args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        image: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
        name: snapshotter
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 5m
            memory: 24Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /etc/tenant
          name: kubeconfig
          readOnly: true
        - mountPath: /csi
          name: socket
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: ${CLUSTER_NAME}-csi
      volumes:
      - name: kubeconfig
        secret:
          secretName: ${CLUSTER_NAME}-kubeconfig
      - configMap:
          name: ${CLUSTER_NAME}-csi
        name: config
      - emptyDir: {}
        name: socket
      - name: account
        projected:
          sources:
          - serviceAccountToken:
              path: token
          - configMap:
              name: kube-root-ca.crt
          - downwardAPI:
              items:
              - fieldRef:
                  fieldPath: metadata.namespace
                path: namespace
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-csi
  namespace: "${NAMESPACE}"
spec:
  clusterSelector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  resources:
  - kind: ConfigMap
    name: ${CLUSTER_NAME}-csi-node
  strategy: Reconcile
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-md-0
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      ${NODE_CONFIG:=#users: none}
      files:
      - content: |
          [Match]
          Name=enp1s0 eth0
          [Network]
          DHCP=yes
        path: /etc/systemd/network/99-first-interface.network
      joinConfiguration:
        nodeRegistration:
          criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
          kubeletExtraArgs:
          - name: cloud-provider
            value: external
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  labels:
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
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
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: ${CLUSTER_NAME}-control-plane
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: KubevirtCluster
    name: "${CLUSTER_NAME}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: ${CLUSTER_NAME}-md-0
  namespace: "${NAMESPACE}"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT:=1}
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: ${CLUSTER_NAME}-md-0
  template:
    metadata:
      labels:
        cluster.x-k8s.io/deployment-name: ${CLUSTER_NAME}-md-0
    spec:
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: ${CLUSTER_NAME}-md-0
      clusterName: "${CLUSTER_NAME}"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}"
      version: "${KUBERNETES_VERSION}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  checks:
    nodeStartupTimeoutSeconds: ${NODE_STARTUP_TIMEOUT_SECONDS:=3600}
    unhealthyNodeConditions:
    - status: Unknown
      timeoutSeconds: ${NODE_LOST_TIMEOUT_SECONDS:=300}
      type: Ready
    - status: "False"
      timeoutSeconds: ${NODE_NOT_READY_TIMEOUT_SECONDS:=1800}
      type: Ready
  clusterName: "${CLUSTER_NAME}"
  remediation:
    triggerIf:
      unhealthyLessThanOrEqualTo: 50%
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: ${CLUSTER_NAME}-control-plane
  namespace: "${NAMESPACE}"
spec:
  kubeadmConfigSpec:
    ${NODE_CONFIG:=#users: none}
    files:
    - content: |
        [Match]
        Name=enp1s0 eth0
        [Network]
        DHCP=yes
      path: /etc/systemd/network/99-first-interface.network
    initConfiguration:
      nodeRegistration:
        criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
        kubeletExtraArgs:
        - name: cloud-provider
          value: external
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_PATH:=unix:///run/containerd/containerd.sock}"
        kubeletExtraArgs:
        - name: cloud-provider
          value: external
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}"
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  version: "${KUBERNETES_VERSION}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
spec:
  controlPlaneServiceTemplate:
    spec:
      type: LoadBalancer
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-${CONTROL_PLANE_TEMPLATE:=control-plane-${KUBERNETES_VERSION/+/-}}"
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      virtualMachineBootstrapCheck:
        checkStrategy: none
      virtualMachineTemplate:
        spec:
          dataVolumeTemplates:
          - metadata:
              name: root
            spec:
              source:
                registry:
                  url: docker://${NODE_VM_IMAGE_TEMPLATE}
              storage:
                accessModes:
                - "${STORAGE_ACCESS_MODE:=ReadWriteOnce}"
                resources:
                  requests:
                    storage: "${ROOT_VOLUME_SIZE:=40Gi}"
                storageClassName: ${STORAGE_CLASS_NAME:=null}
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
                  cores: ${NODE_CPU_CORES:=2}
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: "${NODE_MEMORY:=4Gi}"
              evictionStrategy: External
              volumes:
              - dataVolume:
                  name: root
                name: root
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-${WORKER_TEMPLATE:=md-0-${KUBERNETES_VERSION/+/-}}"
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      virtualMachineBootstrapCheck:
        checkStrategy: none
      virtualMachineTemplate:
        spec:
          dataVolumeTemplates:
          - metadata:
              name: root
            spec:
              source:
                registry:
                  url: docker://${NODE_VM_IMAGE_TEMPLATE}
              storage:
                accessModes:
                - "${STORAGE_ACCESS_MODE:=ReadWriteOnce}"
                resources:
                  requests:
                    storage: "${ROOT_VOLUME_SIZE:=40Gi}"
                storageClassName: ${STORAGE_CLASS_NAME:=null}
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
                  cores: ${NODE_CPU_CORES:=2}
                devices:
                  disks:
                  - disk:
                      bus: virtio
                    name: root
                  networkInterfaceMultiqueue: true
                memory:
                  guest: "${NODE_MEMORY:=4Gi}"
              evictionStrategy: External
              volumes:
              - dataVolume:
                  name: root
                name: root
