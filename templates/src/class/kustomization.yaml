apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The ClusterClass takes the base's templates as they are, and copies from its other objects.
resources:
- ../base
- class.yaml
patches:
- target: {kind: Cluster|KubevirtCluster|KubeadmControlPlane|Machine.*}
  patch: |
    - {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}
replacements:
- source: {kind: KubevirtCluster, fieldPath: spec}
  targets:
  - {select: {kind: KubevirtClusterTemplate}, fieldPaths: [spec.template.spec], options: {create: true}}
- source: {kind: KubeadmControlPlane, fieldPath: spec.kubeadmConfigSpec}
  targets:
  - select: {kind: KubeadmControlPlaneTemplate}
    fieldPaths: [spec.template.spec.kubeadmConfigSpec]
    options: {create: true}
- source: {kind: MachineHealthCheck, fieldPath: spec.checks}
  targets:
  - select: {kind: ClusterClass}
    fieldPaths: [spec.controlPlane.healthCheck.checks, spec.workers.machineDeployments.0.healthCheck.checks]
    options: {create: true}
