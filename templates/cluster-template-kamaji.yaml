apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    capk.cluster.x-k8s.io/template-kind: extra-resource
    cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
  name: ${CLUSTER_NAME}-ccm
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
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-md-0
  namespace: "${NAMESPACE}"
spec:
  template:
    spec:
      ${NODE_CONFIG:=#users: none}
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
    kind: KamajiControlPlane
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
      unhealthyLessThanOrEqualTo: 2
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"
---
apiVersion: controlplane.cluster.x-k8s.io/v1alpha2
kind: KamajiControlPlane
metadata:
  name: ${CLUSTER_NAME}-control-plane
  namespace: "${NAMESPACE}"
spec:
  addons:
    coreDNS: {}
    kubeProxy: {}
  dataStoreName: "${KAMAJI_DATASTORE:=default}"
  network:
    serviceType: LoadBalancer
  replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
  version: "${KUBERNETES_VERSION}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata:
  annotations:
    cluster.x-k8s.io/managed-by: kamaji
  name: "${CLUSTER_NAME}"
  namespace: "${NAMESPACE}"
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
              - containerDisk:
                  image: "${NODE_VM_IMAGE_TEMPLATE}"
                name: root
