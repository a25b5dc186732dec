apiVersion: v1
kind: ConfigMap
metadata:
  name: ccm
data:
  cloud-config: |
    instancesV2:
      # Zones need the right to get the infra cluster's Nodes, which a Role cannot give.
      zoneAndRegionEnabled: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ccm
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-ccm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-ccm
    spec:
      serviceAccountName: ccm
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: ccm
        image: localhost/capkv:dev
        command: [/bin/capkv-ccm]
        args:
        - --cluster-name=tenant
        - --cloud-config=/etc/capkv/cloud-config
        - --kubeconfig=/etc/tenant/value
        # Prometheus sends no token to a Pod that a team controls. The metrics are counts, and name no object.
        - --insecure-diagnostics
        env:
        - name: CAPKV_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
        ports:
        - {name: health, containerPort: 10258}
        livenessProbe:
          httpGet: {path: /healthz, port: health, scheme: HTTPS}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: health, scheme: HTTPS}
          periodSeconds: 5
        resources:
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/tenant, readOnly: true}
        - {name: cloud-config, mountPath: /etc/capkv, readOnly: true}
      volumes:
      - name: kubeconfig
        secret: {secretName: tenant-kubeconfig}
      - name: cloud-config
        configMap: {name: ccm}
