apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubeadmControlPlane}
  patch: |
    - {op: add, path: /spec/kubeadmConfigSpec/format, value: ignition}
    - op: add
      path: /spec/kubeadmConfigSpec/users
      value:
      - name: core
        sshAuthorizedKeys:
        - ${SSH_AUTHORIZED_KEY}
    # Flatcar does not start containerd until a unit asks for it.
    - op: add
      path: /spec/kubeadmConfigSpec/ignition
      value:
        containerLinuxConfig:
          additionalConfig: |
            systemd:
              units:
              - name: kubeadm.service
                dropins:
                - name: after-containerd.conf
                  contents: "[Unit]\nWants=containerd.service\nAfter=containerd.service\n"
replacements:
- source: {kind: KubeadmControlPlane, fieldPath: spec.kubeadmConfigSpec.format}
  targets:
  - {select: {kind: KubeadmConfigTemplate}, fieldPaths: [spec.template.spec.format], options: {create: true}}
- source: {kind: KubeadmControlPlane, fieldPath: spec.kubeadmConfigSpec.users}
  targets:
  - {select: {kind: KubeadmConfigTemplate}, fieldPaths: [spec.template.spec.users], options: {create: true}}
- source: {kind: KubeadmControlPlane, fieldPath: spec.kubeadmConfigSpec.ignition}
  targets:
  - {select: {kind: KubeadmConfigTemplate}, fieldPaths: [spec.template.spec.ignition], options: {create: true}}
