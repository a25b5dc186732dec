apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.kubevirt.io
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: ReadWriteOnceWithFSType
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
      serviceAccountName: capkv-csi
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
      - name: driver
        image: localhost/capkv:dev-csi
        args:
        - --run-controller-service=false
        - --node-name=$(NODE_NAME)
        - --endpoint=unix:/var/lib/kubelet/plugins/csi.kubevirt.io/csi.sock
        - --topology
        - --health-addr=:10300
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        ports:
        - {name: health, containerPort: 10300}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: health}
        resources:
          requests: {cpu: 5m, memory: 16Mi}
          limits: {memory: 512Mi}
        securityContext: {privileged: true}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
        - {name: dev, mountPath: /dev}
        - {name: sys, mountPath: /sys}
      - name: registrar
        image: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
        args:
        - --csi-address=/csi/csi.sock
        - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.kubevirt.io/csi.sock
        resources:
          requests: {cpu: 1m, memory: 16Mi}
          limits: {memory: 128Mi}
        # Under SELinux only a privileged container may use the socket of another.
        securityContext: {privileged: true}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: socket, mountPath: /csi}
        - {name: registry, mountPath: /registration}
      volumes:
      - name: socket
        hostPath: {path: /var/lib/kubelet/plugins/csi.kubevirt.io, type: DirectoryOrCreate}
      - name: registry
        hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
      - name: kubelet
        hostPath: {path: /var/lib/kubelet, type: Directory}
      - name: dev
        hostPath: {path: /dev, type: Directory}
      - name: sys
        hostPath: {path: /sys, type: Directory}
