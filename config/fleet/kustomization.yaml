apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# One CCM for every Cluster that opts in. It has no replicas until it is switched on.
namespace: capk-system
resources:
- rbac.yaml
- deployment.yaml
