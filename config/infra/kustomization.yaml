apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The account that a management cluster uses in one namespace of a separate infra cluster.
resources:
- rbac.yaml
