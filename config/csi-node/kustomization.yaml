apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The part of the CSI driver that runs in the tenant. It has no credentials for the infra cluster.
resources:
- rbac.yaml
- driver.yaml
