apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# For a tenant whose CCM is not to have an administrator's kubeconfig.
namespace: kube-system
resources:
- rbac.yaml
