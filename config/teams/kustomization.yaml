apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Whoever has Kubernetes' own role view or admin in a namespace gets one of these roles there.
resources:
- rbac.yaml
