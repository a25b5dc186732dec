apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# The CCM uses the infra Secret, which a Pod can mount only from its own namespace, and needs no role here.
patches:
- target: {kind: KubevirtCluster}
  patch: |
    - {op: remove, path: /spec/infraClusterSecretRef/namespace}
- target: {kind: Role|RoleBinding}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: ConfigMap}
  patch: |
    - op: replace
      path: /data/cloud-config
      value: |
        kubeconfig: /etc/infra/kubeconfig
        namespaceFile: /etc/infra/namespace
        instancesV2:
          zoneAndRegionEnabled: false
- target: {kind: Deployment}
  patch: |
    - op: add
      path: /spec/template/spec/automountServiceAccountToken
      value: false
    - op: add
      path: /spec/template/spec/containers/0/volumeMounts/-
      value: {name: infra, mountPath: /etc/infra, readOnly: true}
    - op: add
      path: /spec/template/spec/volumes/-
      value:
        name: infra
        secret:
          secretName: ${INFRA_SECRET_NAME:=external-infra-kubeconfig}
