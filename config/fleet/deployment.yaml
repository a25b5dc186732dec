# The operator's policy is the key cloud-config of the ConfigMap capk-fleet. That is not shipped, so that
# an upgrade does not replace it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: capk-fleet
spec:
  replicas: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-fleet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-fleet
    spec:
      serviceAccountName: capk-fleet
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: ccm
        image: localhost/capkv:dev
        command: [/bin/capkv-ccm]
        args:
        - --fleet
        - --cloud-config=/etc/capkv/cloud-config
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
          limits: {memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: cloud-config, mountPath: /etc/capkv, readOnly: true}
      volumes:
      - name: cloud-config
        configMap: {name: capk-fleet, optional: true}
---
# With one replica it holds up no drain.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: capk-fleet
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-fleet
