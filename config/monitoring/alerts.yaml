apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: capkv
spec:
  groups:
  # These compare with the time at which a problem began, so a restart of the provider does not delay them, and the
  # many short waits of a roll do not add up.
  - name: capkv-clusters
    rules:
    - alert: CapkvClusterNotReady
      expr: >-
        time() - min by (cluster_namespace, cluster_name)
        (capkv_cluster_problem_start_time_seconds{problem="ClusterNotReady"}) > 15 * 60
      labels: {severity: warning}
      annotations:
        summary: "The infrastructure of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} is not ready. Its API Service may have no load balancer."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
    # The import of a disk may take long.
    - alert: CapkvMachineNotReady
      expr: >-
        time() - min by (cluster_namespace, cluster_name)
        (capkv_cluster_problem_start_time_seconds{problem="MachineNotReady"}) > 30 * 60
      labels: {severity: warning}
      annotations:
        summary: "A machine of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has not been ready for {{ $value | humanizeDuration }}."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
    - alert: CapkvNodeNotJoined
      expr: >-
        time() - min by (cluster_namespace, cluster_name)
        (capkv_cluster_problem_start_time_seconds{problem="NodeNotJoined"}) > 30 * 60
      labels: {severity: warning}
      annotations:
        summary: "A machine of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has had no Node for {{ $value | humanizeDuration }}."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
    - alert: CapkvHostDrainBlocked
      expr: >-
        time() - min by (cluster_namespace, cluster_name)
        (capkv_cluster_problem_start_time_seconds{problem="HostDrainWaiting"}) > 30 * 60
      labels: {severity: warning}
      annotations:
        summary: "A VM of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has held up the drain of its host for {{ $value | humanizeDuration }}."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
    # It may be so for a while during a roll or a drain.
    - alert: CapkvQuorumOnOneHost
      expr: >-
        time() - min by (cluster_namespace, cluster_name)
        (capkv_cluster_problem_start_time_seconds{problem="QuorumOnOneHost"}) > 30 * 60
      labels: {severity: warning}
      annotations:
        summary: "Most control-plane VMs of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} run on one host."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
  - name: capkv
    rules:
    - alert: CapkvProviderHasNoLeader
      expr: absent(capkv_leases{job="capk-provider-metrics", state="held"} > 0)
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: No provider is working, so no VM is made, deleted or evacuated.
    # No Pod is available, or the cluster's own Pods all wait for the lease.
    - alert: CapkvCCMDown
      expr: >-
        max by (cluster_namespace, cluster_name) (capkv_cluster_ccm_available) == 0
        or (
          max by (cluster_namespace, cluster_name) (capkv_cluster_ccm_available)
          and on (cluster_namespace, cluster_name) capkv_leases{state="awaited"} > 0
          unless on (cluster_namespace, cluster_name) capkv_leases{state="held"} > 0
        )
      for: 10m
      labels: {severity: critical}
      annotations:
        summary: "The CCM of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} is not working, so new Nodes and load balancers wait."
        description: "Run capkv status -n {{ $labels.cluster_namespace }} {{ $labels.cluster_name }}."
    # The second part also covers servers that no condition tells of, such as the management cluster's.
    - alert: CapkvClusterUnreachable
      expr: >-
        count by (cluster_namespace, cluster_name) (capkv_cluster_problem_start_time_seconds{problem="Unreachable"})
        or sum by (job, cluster, cluster_namespace, cluster_name) (capkv_clusters{state="unreachable"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: >-
          {{ if $labels.cluster_name }}An API server that cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} needs does not answer, or refuses its credentials.
          {{- else }}{{ $value }} {{ $labels.cluster }} API servers do not answer, or refuse their credentials.{{ end }}
    - alert: CapkvMachinesFailing
      expr: sum by (reason) (capkv_machines{state="failing"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} machines are stuck with {{ $labels.reason }}. Run capkv status -A."
    # The fleet's CCM also counts these Services in capkv_mirrors, without their cluster.
    - alert: CapkvMirrorsPending
      expr: >-
        sum by (job, cluster_namespace, cluster_name)
        (capkv_cluster_pending_services or capkv_mirrors{state="pending", job!="capk-fleet-metrics"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: >-
          {{ $value }} tenant Services{{ if $labels.cluster_name }} of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }}{{ end }} have no address.
          Run capkv status.
    - alert: CapkvReconcilesFailing
      expr: sum by (job, kind, cluster_namespace, cluster_name) (rate(capkv_reconciles_total{result="error"}[10m])) > 0.02
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: >-
          Passes over {{ $labels.kind }} keep failing{{ if $labels.cluster_name }} in the CCM of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }}{{ end }}.
          See the log.
