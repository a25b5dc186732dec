# An account that may do nothing but read the metrics.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capk-metrics
---
apiVersion: v1
kind: Secret
metadata:
  name: capk-metrics-token
  annotations:
    kubernetes.io/service-account.name: capk-metrics
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-metrics-reader
rules:
- nonResourceURLs: [/metrics]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capk-metrics-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capk-metrics-reader}
subjects:
- {kind: ServiceAccount, name: capk-metrics}
---
apiVersion: v1
kind: Service
metadata:
  name: capk-provider-metrics
  labels: {app.kubernetes.io/part-of: capkv}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: capkv-provider}
  ports:
  - {name: metrics, port: 8443}
---
apiVersion: v1
kind: Service
metadata:
  name: capk-fleet-metrics
  labels: {app.kubernetes.io/part-of: capkv}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: capkv-fleet}
  ports:
  - {name: metrics, port: 10258}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: capkv
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: capkv}
  endpoints:
  - port: metrics
    scheme: https
    authorization:
      credentials: {name: capk-metrics-token, key: token}
    # The certificates are self-signed.
    tlsConfig: {insecureSkipVerify: true}
---
# Each cluster's own CCM. A team controls that Pod, so it gets no token, cannot redirect the request, and cannot
# choose its namespace label or add many series.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: capkv-ccm
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/name: capkv-ccm}
    matchExpressions:
    - {key: cluster.x-k8s.io/cluster-name, operator: Exists}
  sampleLimit: 20
  podMetricsEndpoints:
  - port: health
    scheme: https
    followRedirects: false
    tlsConfig: {insecureSkipVerify: true}
    relabelings:
    - {action: replace, targetLabel: job, replacement: capk-ccm}
    - {action: replace, targetLabel: cluster_namespace, sourceLabels: [__meta_kubernetes_namespace]}
    - {action: replace, targetLabel: cluster_name, sourceLabels: [__meta_kubernetes_pod_label_cluster_x_k8s_io_cluster_name]}
    # Only what the alerts read.
    metricRelabelings:
    - action: keep
      sourceLabels: [__name__, state, result]
      regex: capkv_(leases|mirrors);.*|capkv_clusters;unreachable;|capkv_reconciles_total;;error
