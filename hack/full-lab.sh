#!/usr/bin/env bash
# Gets what the full lab needs beyond the light one, into .tools: Cluster API, etcd and MetalLB as the Go
# module tools that hack/cluster-api and hack/metallb pin (unless CAPI_BIN and METALLB_BIN name ready ones),
# csi-sanity as hack/csi-sanity pins it, and the packages of a node.
# With --check it only tells whether this machine can run that lab, and can get the Go modules.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=test/node/cgroups.sh
source test/node/cgroups.sh

module=sigs.k8s.io/cluster-api
node_packages=(busybox-static cloud-init containerd containernetworking-plugins e2fsprogs iproute2 iptables jq nftables
  openssh-server runc xfsprogs)

# Usage: source_of PINS MODULE
source_of() {
  go -C "hack/$1" list -m -f '{{.Dir}}' "$2"
}

# The files are named as in a Cluster API release, and the controllers as their images.
build_cluster_api() {
  local folder=$1 source name package
  echo "Building Cluster API and etcd into .tools; this takes some minutes" >&2
  while read -r name package; do
    build_tool cluster-api "$folder/$name" "$package"
  done <<END
clusterctl $module/cmd/clusterctl
cluster-api-controller $module
kubeadm-bootstrap-controller $module/bootstrap/kubeadm
kubeadm-control-plane-controller $module/controlplane/kubeadm
etcd go.etcd.io/etcd/server/v3
END
  source=$(source_of cluster-api "$module")
  kustomize build "$source/config/default" >"$folder/core-components.yaml"
  kustomize build "$source/bootstrap/kubeadm/config/default" >"$folder/bootstrap-components.yaml"
  kustomize build "$source/controlplane/kubeadm/config/default" >"$folder/control-plane-components.yaml"
  cat "$source/metadata.yaml" >"$folder/metadata.yaml"
}

# The files are named as in MetalLB's images and its repository.
build_metallb() {
  local folder=$1 metallb=go.universe.tf/metallb
  echo "Building MetalLB into .tools" >&2
  build_tool metallb "$folder/controller" "$metallb/controller"
  build_tool metallb "$folder/speaker" "$metallb/speaker"
  cat "$(source_of metallb "$metallb")/config/manifests/metallb-native.yaml" >"$folder/metallb-native.yaml"
}

build_csi_sanity() {
  echo "Building csi-sanity into .tools" >&2
  build_tool csi-sanity "$1/csi-sanity" github.com/kubernetes-csi/csi-test/v5/cmd/csi-sanity
}

unpack_node() {
  local folder=$1 name
  debian_unpack "$folder" "${node_packages[@]}"
  # A node sees only /usr, and packages still name the folders that were merged into it.
  for name in bin lib sbin; do
    [[ ! -d $folder/$name ]] || cp -alf "$folder/$name" "$folder/usr"
  done
}

((EUID == 0)) || fail "The full lab needs root."
parent_cgroups >/dev/null
if [[ -z ${CAPI_BIN:-} || -z ${METALLB_BIN:-} || -z ${CSI_SANITY_BIN:-} ]]; then
  type -P go >/dev/null || fail "Install Go, or set CAPI_BIN, METALLB_BIN and CSI_SANITY_BIN as docs/lab.md describes."
fi
[[ -n ${CAPI_BIN:-} ]] || go -C hack/cluster-api mod download
[[ -n ${METALLB_BIN:-} ]] || go -C hack/metallb mod download
[[ -n ${CSI_SANITY_BIN:-} ]] || go -C hack/csi-sanity mod download
[[ ${1:-} != --check ]] || exit 0
[[ -n ${CAPI_BIN:-} ]] || fill cluster-api "$(cksum <hack/cluster-api/go.mod)" build_cluster_api
[[ -n ${METALLB_BIN:-} ]] || fill metallb "$(cksum <hack/metallb/go.mod)" build_metallb
[[ -n ${CSI_SANITY_BIN:-} ]] || fill csi-sanity "$(cksum <hack/csi-sanity/go.mod)" build_csi_sanity
fill node "${node_packages[*]}" unpack_node
