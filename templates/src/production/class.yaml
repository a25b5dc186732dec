apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: kubevirt-production
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: KubevirtClusterTemplate, name: kubevirt-production}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: kubevirt-production}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: KubevirtMachineTemplate, name: kubevirt-production}
    healthCheck:
      checks: &checks
        # Long enough for the import of an image, or for the infra cluster to add a host.
        nodeStartupTimeoutSeconds: 3600
        unhealthyNodeConditions:
        - {type: Ready, status: Unknown, timeoutSeconds: 300}
        - {type: Ready, status: "False", timeoutSeconds: 1800}
    # A dead guest gives up its volumes only when its VM is deleted.
    deletion: &deletion
      nodeVolumeDetachTimeoutSeconds: 600
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: kubevirt-production}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: KubevirtMachineTemplate, name: kubevirt-production}
      deletion: *deletion
      healthCheck:
        checks: *checks
        remediation:
          # When most Nodes fail together the cause is shared, and replacing them would only destroy them.
          triggerIf: {unhealthyLessThanOrEqualTo: 50%}
