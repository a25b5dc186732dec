# Sees the state of clusters. Bootstrap configurations, control planes and ClusterClasses are left out, since they
# can hold join tokens, password hashes and the contents of files.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-viewer
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters, machinedeployments, machinedrainrules, machinehealthchecks, machines, machinesets]
  verbs: [get, list, watch]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources:
  - kubevirtclusters
  - kubevirtclustertemplates
  - kubevirtmachines
  - kubevirtmachinetemplates
  - kubevirtremediations
  - kubevirtremediationtemplates
  verbs: [get, list, watch]
- apiGroups: [ipam.cluster.x-k8s.io]
  resources: [ipaddressclaims, ipaddresses]
  verbs: [get, list, watch]
# For `capkv status`, also where KubeVirt's and CDI's own roles are not aggregated.
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstances, virtualmachines]
  verbs: [get, list, watch]
- apiGroups: [cdi.kubevirt.io]
  resources: [datavolumes]
  verbs: [get, list, watch]
---
# Makes, changes and deletes clusters. It adds to capk-viewer, which admin includes through view. Only controllers
# may write a status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capk-owner
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [clusterclasses, clusters, machinedeployments, machinedrainrules, machinehealthchecks, machines, machinesets]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources:
  - kubevirtclusters
  - kubevirtclustertemplates
  - kubevirtmachines
  - kubevirtmachinetemplates
  - kubevirtremediationtemplates
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [bootstrap.cluster.x-k8s.io]
  resources: [kubeadmconfigs, kubeadmconfigtemplates, talosconfigs, talosconfigtemplates]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [kamajicontrolplanes, kubeadmcontrolplanes, kubeadmcontrolplanetemplates, taloscontrolplanes]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [addons.cluster.x-k8s.io]
  resources: [clusterresourcesets]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments/scale]
  verbs: [get, update, patch]
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [kamajicontrolplanes/scale, kubeadmcontrolplanes/scale, taloscontrolplanes/scale]
  verbs: [get, update, patch]
