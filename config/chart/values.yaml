# capkv's image, and that of the CSI driver's node part. Empty means the release's.
image: ""
csiImage: ""
# Where every image is to come from, the add-ons' too. It replaces all that precedes an image's last slash.
imageRepository: ""

# Each of the two also takes resources, which replace the container's, and the Pod's
# nodeSelector, tolerations, affinity and imagePullSecrets.
provider:
  replicas: 1
  extraArgs: []
# The CCM that serves every Cluster which opts in. With no replicas it is off.
fleet:
  replicas: 1
  extraArgs: []

# Registers the hooks for growing running VMs. Cluster API needs its feature gates RuntimeSDK and InPlaceUpdates.
liveResize: false
# Adds the alerts, the dashboard and what Prometheus scrapes. It needs the Prometheus Operator's CRDs.
monitoring: false
