apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- cluster.yaml
- machines.yaml
- kubeadm.yaml
# Both machine templates start from this one spec.
patches:
- target: {kind: KubevirtMachineTemplate}
  path: vm.yaml
