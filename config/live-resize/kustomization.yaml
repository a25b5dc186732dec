apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Turns live resize on. It is not in the default install: the hooks are alpha, and only one extension may serve them.
resources:
- extension.yaml
