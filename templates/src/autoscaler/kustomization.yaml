apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- objects
patches:
# With no replicas of its own, applying the manifest again does not undo the autoscaler's work.
- target: {kind: MachineDeployment}
  patch: |
    - {op: remove, path: /spec/replicas}
    - op: add
      path: /metadata/annotations
      value:
        cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: ${WORKER_MACHINE_COUNT:=0}
        cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: ${WORKER_MAX_COUNT:=5}
