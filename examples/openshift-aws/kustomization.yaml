apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# A cluster on OpenShift Virtualization in AWS. See docs/openshift-aws.md.
namespace: ${NAMESPACE}
resources:
- ../../templates/src/base
components:
- ../../templates/src/lb
- ../../templates/src/disk
- ../../templates/src/kccm
patches:
- target: {kind: KubevirtMachineTemplate}
  patch: |
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/nodeSelector
      value: {node-role.kubernetes.io/metal: ""}
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/template/spec/tolerations
      value: [{key: dedicated, operator: Equal, value: metal, effect: NoSchedule}]
    # With this, OVN-Kubernetes moves a VM's address along with it, and KubeVirt migrates a VM on the bridge binding.
    # That also takes a disk that two hosts can mount.
    - op: add
      path: /spec/template/spec/virtualMachineTemplate/spec/template/metadata
      value:
        annotations: {kubevirt.io/allow-pod-bridge-network-live-migration: ""}
    - op: replace
      path: /spec/template/spec/virtualMachineTemplate/spec/dataVolumeTemplates/0/spec/storage/accessModes/0
      value: ${STORAGE_ACCESS_MODE:=ReadWriteMany}
- target: {kind: KubevirtCluster}
  patch: |
    - op: add
      path: /spec/controlPlaneServiceTemplate/metadata
      value:
        annotations: {service.beta.kubernetes.io/aws-load-balancer-type: nlb}
- target: {kind: ConfigMap}
  patch: |
    - op: replace
      path: /data/cloud-config
      value: |
        infraAnnotations:
          service.beta.kubernetes.io/aws-load-balancer-type: nlb
        loadBalancer:
          # Others would let a tenant choose subnets, security groups and addresses of the AWS account.
          allowedAnnotations: [service.beta.kubernetes.io/aws-load-balancer-internal]
        instancesV2:
          zoneAndRegionEnabled: false
