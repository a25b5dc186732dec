apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Cluster Autoscaler for one tenant, to run in the namespace of its Cluster. An overlay sets the last argument and the
# kubeconfig volume.
resources:
- rbac.yaml
- deployment.yaml
