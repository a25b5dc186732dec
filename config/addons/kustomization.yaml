apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The roles of a cluster's add-ons, as ClusterRoles. The provider binds each in that cluster's namespace only.
namePrefix: capk-addon-
resources:
- ../autoscaler
- ../ccm
- ../csi
patches:
- target: {kind: ConfigMap|Deployment|RoleBinding|ServiceAccount}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: Role}
  patch: |
    - {op: replace, path: /kind, value: ClusterRole}
