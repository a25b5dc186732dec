apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The ClusterClass. cluster.yaml is the flavor, and is copied as it is.
resources:
- class.yaml
- templates.yaml
patches:
- path: variables.yaml
- path: patches.yaml
