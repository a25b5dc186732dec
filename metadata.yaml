apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Metadata
releaseSeries:
- {major: 0, minor: 13, contract: v1beta2}
- {major: 0, minor: 12, contract: v1beta2}
# The Go provider's, so that clusterctl can upgrade from them.
- {major: 0, minor: 11, contract: v1beta2}
- {major: 0, minor: 10, contract: v1beta1}
- {major: 0, minor: 1, contract: v1beta1}
