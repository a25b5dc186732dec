apiVersion: v1
kind: ServiceAccount
metadata:
  name: capk-manager
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-manager-role
rules:
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtclusters, kubevirtmachines]
  verbs: [list, watch, patch]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtmachines]
  verbs: [get]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtclusters/status, kubevirtmachines/status, kubevirtmachinetemplates/status, kubevirtremediations/status]
  verbs: [patch]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtmachinetemplates, kubevirtremediations]
  verbs: [list, watch]
# An IPAddressClaim blocks the deletion of the machine that owns it.
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [kubevirtmachines/finalizers]
  verbs: [update]
# Giving a restored claim its owner again takes the right to delete it.
- apiGroups: [ipam.cluster.x-k8s.io]
  resources: [ipaddressclaims]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [ipam.cluster.x-k8s.io]
  resources: [ipaddresses]
  verbs: [get]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get, list, watch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines]
  verbs: [get, list, watch, patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines/status]
  verbs: [patch]
# Optional: a Node is drained by the same rules as Cluster API drains it.
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedrainrules]
  verbs: [list, watch]
# Optional: tells which port the API servers listen on, if the Cluster asks for an unusual one.
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [kubeadmcontrolplanes]
  verbs: [get]
- apiGroups: [kubevirt.io]
  resources: [virtualmachines]
  verbs: [get, list, watch, create, delete]
# Optional: keeps a control-plane VM from starting again with a blank disk.
- apiGroups: [kubevirt.io]
  resources: [virtualmachines]
  verbs: [patch]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstances]
  verbs: [get, list, watch, delete]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstancemigrations]
  verbs: [list, watch, create, delete]
- apiGroups: [instancetype.kubevirt.io]
  resources: [virtualmachineinstancetypes, virtualmachineclusterinstancetypes]
  verbs: [list, watch]
- apiGroups: [cdi.kubevirt.io]
  resources: [datavolumes]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [snapshot.storage.k8s.io]
  resources: [volumesnapshots]
  verbs: [list, delete]
- apiGroups: [""]
  resources: [secrets, services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
# OpenShift asks for this before a slice may hold an address of the pod network.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices/restricted]
  verbs: [create]
# Optional: for spec.isolation.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# Optional: KubeVirt gives some causes of a failed start only in an Event.
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
# To tell who may read the metrics.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
# Optional: its UID tells this cluster from the one that objects were moved from.
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
# These remove the CCM and the CSI driver of a deleted cluster.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, watch, delete]
- apiGroups: [""]
  resources: [configmaps, serviceaccounts]
  verbs: [list, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [list, delete]
- apiGroups: [addons.cluster.x-k8s.io]
  resources: [clusterresourcesets]
  verbs: [list, delete]
# Optional: for spec.addons.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [create, patch]
- apiGroups: [""]
  resources: [configmaps, serviceaccounts]
  verbs: [watch, create, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  verbs: [watch, create, patch]
- apiGroups: [addons.cluster.x-k8s.io]
  resources: [clusterresourcesets]
  verbs: [watch, create, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [capk-addon-autoscaler, capk-addon-ccm, capk-addon-csi]
  verbs: [bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capk-manager-rolebinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capk-manager-role}
subjects:
- {kind: ServiceAccount, name: capk-manager}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capk-leader-election-role
rules:
# No lease is named, since --leader-election-id may choose another.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, patch]
# Optional: add-ons get the image of the provider's own Pod.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capk-leader-election-rolebinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capk-leader-election-role}
subjects:
- {kind: ServiceAccount, name: capk-manager}
