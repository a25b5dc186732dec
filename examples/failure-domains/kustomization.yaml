apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# A control plane over two zones of this cluster and a second cluster. See docs/failure-domains.md.
namespace: ${NAMESPACE}
resources:
- ../../templates/src/base
components:
- ../../templates/src/lb
- ../../templates/src/fleet
patches:
- target: {kind: KubevirtCluster}
  patch: |
    - op: add
      path: /spec/failureDomains
      value:
      - name: a
        nodeSelector: {topology.kubernetes.io/zone: zone-a}
      - name: b
        nodeSelector: {topology.kubernetes.io/zone: zone-b}
      - name: annex
        infraClusterSecretRef: {name: annex-kubeconfig}
- target: {kind: MachineDeployment}
  patch: |
    - {op: add, path: /spec/template/spec/failureDomain, value: b}
