apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# The CCM runs in the management cluster, so it needs no tenant Node, CNI or toleration to start.
resources:
- objects
components:
- ../external
