apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# The class makes everything but the Cluster.
patches:
- target: {kind: Kube.*|Machine.*}
  patch: |
    {$patch: delete, kind: any, metadata: {name: any}}
- target: {kind: Cluster}
  patch: |
    - {op: remove, path: /spec/infrastructureRef}
    - {op: remove, path: /spec/controlPlaneRef}
    - op: add
      path: /spec/topology
      value:
        classRef: {name: kubevirt}
        version: ${KUBERNETES_VERSION}
        controlPlane:
          replicas: ${CONTROL_PLANE_MACHINE_COUNT:=1}
        workers:
          machineDeployments:
          - class: worker
            name: md-0
            replicas: ${WORKER_MACHINE_COUNT:=1}
        variables:
        - name: image
          value: ${NODE_VM_IMAGE_TEMPLATE}
        - name: cpuCores
          value: ${NODE_CPU_CORES:=2}
        - name: memory
          value: ${NODE_MEMORY:=4Gi}
        - name: serviceType
          value: ${SERVICE_TYPE:=ClusterIP}
