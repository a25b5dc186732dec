apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# For the Prometheus operator and Grafana's dashboard sidecar. It is not part of a release.
namespace: capk-system
resources:
- scrape.yaml
- alerts.yaml
configMapGenerator:
- name: capk-dashboard
  files: [dashboard.json]
  options:
    disableNameSuffixHash: true
    labels: {grafana_dashboard: "1"}
