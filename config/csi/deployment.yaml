apiVersion: v1
kind: ConfigMap
metadata:
  name: csi
data:
  config: |
    storageClasses:
    - name: kubevirt
      default: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi
spec:
  replicas: 1
  # Two drivers would each keep the tenant's classes to their own configuration.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-csi
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-csi
    spec:
      serviceAccountName: csi
      # The sidecars read what the tenant writes, so only the driver gets the account's token.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # The sidecars' images name no user. On OpenShift, which assigns one, remove this.
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: driver
        image: localhost/capkv:dev
        command: [/bin/capkv-csi]
        args:
        - --infra-cluster-labels=cluster.x-k8s.io/cluster-name=tenant
        - --tenant-cluster-kubeconfig=/etc/tenant/value
        - --config=/etc/capkv/config
        - --run-node-service=false
        - --topology
        - --health-addr=:10301
        env:
        - name: CAPKV_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
        ports:
        - {name: health, containerPort: 10301}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: health}
          periodSeconds: 5
        resources:
          requests: {cpu: 5m, memory: 16Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: socket, mountPath: /csi}
        - {name: config, mountPath: /etc/capkv, readOnly: true}
        - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      - name: provisioner
        image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
        args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        - --default-fstype=ext4
        - --strict-topology
        resources:
          requests: {cpu: 5m, memory: 24Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: socket, mountPath: /csi}
      - name: attacher
        image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
        args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        - --worker-threads=50
        resources:
          requests: {cpu: 5m, memory: 24Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: socket, mountPath: /csi}
      - name: resizer
        image: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
        args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        # With this on, it would keep every Pod of the tenant in memory.
        - --handle-volume-inuse-error=false
        resources:
          requests: {cpu: 5m, memory: 24Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: socket, mountPath: /csi}
      - name: snapshotter
        image: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
        args:
        - --csi-address=/csi/csi.sock
        - --kubeconfig=/etc/tenant/value
        - --leader-election
        - --leader-election-namespace=kube-system
        - --timeout=3m
        resources:
          requests: {cpu: 5m, memory: 24Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: socket, mountPath: /csi}
      volumes:
      - name: kubeconfig
        secret: {secretName: tenant-kubeconfig}
      - name: config
        configMap: {name: csi}
      - name: socket
        emptyDir: {}
      - name: account
        projected:
          sources:
          - serviceAccountToken: {path: token}
          - configMap: {name: kube-root-ca.crt}
          - downwardAPI:
              items:
              - {path: namespace, fieldRef: {fieldPath: metadata.namespace}}
