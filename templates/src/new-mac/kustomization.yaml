# Keeps a node on a persistent disk reachable after a restart, which gives its VM a new MAC address.
# docs/node-images.md has the reason.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubeadmControlPlane}
  patch: |
    - op: add
      path: /spec/kubeadmConfigSpec/files
      value:
      - path: /etc/systemd/network/99-first-interface.network
        content: "[Match]\nName=enp1s0 eth0\n[Network]\nDHCP=yes\n"
- target: {kind: KubeadmConfigTemplate}
  patch: |
    - op: add
      path: /spec/template/spec/files
      value:
      - path: /etc/systemd/network/99-first-interface.network
        content: "[Match]\nName=enp1s0 eth0\n[Network]\nDHCP=yes\n"
