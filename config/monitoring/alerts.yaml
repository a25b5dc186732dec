apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: capkv
spec:
  groups:
  - name: capkv
    rules:
    - alert: CapkvProviderHasNoLeader
      expr: absent(capkv_leases{job="capk-provider-metrics", state="held"} > 0)
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: No provider is working, so no VM is made, deleted or evacuated.
    - alert: CapkvClusterUnreachable
      expr: sum by (job, cluster) (capkv_clusters{state="unreachable"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} {{ $labels.cluster }} API servers do not answer, or refuse their credentials."
    - alert: CapkvMachinesFailing
      expr: sum by (reason) (capkv_machines{state="failing"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} machines are stuck with {{ $labels.reason }}. Run capkv status."
    - alert: CapkvMirrorsPending
      expr: sum by (job) (capkv_mirrors{state="pending"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} tenant Services have no address. Run capkv status."
    - alert: CapkvReconcilesFailing
      expr: sum by (job, kind) (rate(capkv_reconciles_total{result="error"}[10m])) > 0.02
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: "Passes over {{ $labels.kind }} keep failing. See the log."
