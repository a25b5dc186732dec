apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The controller of one tenant's CSI driver, to run in the namespace of its VMs. An overlay sets the first
# argument to the cluster's name and the kubeconfig volume to its Secret.
resources:
- rbac.yaml
- deployment.yaml
