apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The names are the Go provider's, so that installing this replaces it.
namespace: capk-system
resources:
- rbac.yaml
- priority.yaml
- deployment.yaml
