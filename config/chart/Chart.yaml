# `make release` adds the version, and the manifests that the template reads.
apiVersion: v2
name: capkv
description: Kubernetes clusters on KubeVirt, as a Cluster API provider with a cloud controller manager
kubeVersion: ">=1.31.0-0"
