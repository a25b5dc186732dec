apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubevirtMachineTemplate}
  patch: |
    - op: replace
      path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/volumes/0
      value: {name: root, dataVolume: {name: root}}
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/dataVolumeTemplates
      value:
      - metadata: {name: root}
        spec:
          source:
            registry:
              url: docker://${NODE_VM_IMAGE_TEMPLATE}
          storage:
            storageClassName: ${STORAGE_CLASS_NAME:=null}
            accessModes:
            - ${STORAGE_ACCESS_MODE:=ReadWriteOnce}
            resources:
              requests:
                storage: ${ROOT_VOLUME_SIZE:=40Gi}
