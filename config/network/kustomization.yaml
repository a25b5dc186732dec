apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# A tenant's network plugin. The provider sets its range, port and image.
resources:
- flannel.yaml
