apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# A control plane in this cluster, and workers that KubeStellar delivers. See docs/kubestellar.md.
namespace: ${NAMESPACE}
resources:
- ../../../templates/src/base
components:
- ../../../templates/src/lb
patches:
- target: {kind: KubevirtCluster}
  patch: |
    - op: add
      path: /spec/failureDomains
      value:
      - name: here
      - name: edge-1
        infraClusterSecretRef: {name: wds-kubeconfig}
        kubeStellar: {destination: edge-1}
- target: {kind: MachineDeployment}
  patch: |
    - {op: add, path: /spec/template/spec/failureDomain, value: edge-1}
