apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
- pairs:
    cluster.x-k8s.io/provider: infrastructure-kubevirt
resources:
- namespace.yaml
- ../addons
- ../crd
- ../fleet
- ../provider
- ../teams
- ../webhook
