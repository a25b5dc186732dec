apiVersion: apps/v1
kind: Deployment
metadata:
  name: capk-controller-manager
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-provider
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-provider
    spec:
      serviceAccountName: capk-manager
      priorityClassName: capk-controllers
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      containers:
      - name: manager
        image: localhost/capkv:dev
        command: [/bin/capkv-provider]
        args:
        - --leader-elect
        env:
        # The add-ons' images. While these are empty, they follow the image of the provider's own Pod.
        - {name: CAPKV_IMAGE, value: ""}
        - {name: CAPKV_CSI_IMAGE, value: ""}
        - {name: CAPKV_IMAGE_REPOSITORY, value: ""}
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - name: CAPKV_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
        ports:
        - {name: health, containerPort: 9440}
        - {name: metrics, containerPort: 8443}
        - {name: webhook, containerPort: 9443}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: health}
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
        - {name: webhook-cert, mountPath: /tmp/k8s-webhook-server/serving-certs, readOnly: true}
      volumes:
      - name: webhook-cert
        secret: {secretName: capk-webhook-service-cert}
---
# With one replica it holds up no drain.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: capk-controller-manager
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-provider
