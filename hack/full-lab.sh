#!/usr/bin/env bash
# Gets what the full lab needs beyond the light one, into .tools: Cluster API and etcd as the Go module
# tools that hack/cluster-api pins (unless CAPI_BIN names ready ones), and the packages of a node.
# With --check it only tells whether this machine can run that lab, and can get the Go modules.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

module=sigs.k8s.io/cluster-api
node_packages=(busybox-static cloud-init containerd containernetworking-plugins iproute2 nftables openssh-server runc)

pinned_go() {
  go -C hack/cluster-api "$@"
}

# The files are named as in a Cluster API release, and the controllers as their images.
build_cluster_api() {
  local folder=$1 source name package
  echo "Building Cluster API and etcd into .tools; this takes some minutes" >&2
  while read -r name package; do
    CGO_ENABLED=0 pinned_go build -gcflags=all=-dwarf=false -ldflags='-s -w' -o "$folder/$name" "$package"
  done <<END
clusterctl $module/cmd/clusterctl
cluster-api-controller $module
kubeadm-bootstrap-controller $module/bootstrap/kubeadm
kubeadm-control-plane-controller $module/controlplane/kubeadm
etcd go.etcd.io/etcd/server/v3
END
  source=$(pinned_go list -m -f '{{.Dir}}' "$module")
  kustomize build "$source/config/default" >"$folder/core-components.yaml"
  kustomize build "$source/bootstrap/kubeadm/config/default" >"$folder/bootstrap-components.yaml"
  kustomize build "$source/controlplane/kubeadm/config/default" >"$folder/control-plane-components.yaml"
  cat "$source/metadata.yaml" >"$folder/metadata.yaml"
}

unpack_node() {
  local folder=$1 name
  debian_unpack "$folder" "${node_packages[@]}"
  # A node sees only /usr, and packages still name the folders that were merged into it.
  for name in bin lib sbin; do
    [[ ! -d $folder/$name ]] || cp -alf "$folder/$name" "$folder/usr"
  done
}

# Runs a function that fills a folder, unless the folder was completed from the same inputs.
fill() {
  local folder=$TOOLS/$1 function=$2 inputs=$3
  if [[ ! -f $folder/inputs || $(<"$folder/inputs") != "$inputs" ]]; then
    rm -rf "$folder"
    "$function" "$folder"
    echo "$inputs" >"$folder/inputs"
  fi
}

((EUID == 0)) || fail "The full lab needs root."
[[ -d /sys/fs/cgroup/memory && ! -f /sys/fs/cgroup/cgroup.controllers ]] || fail "The full lab needs cgroup v1."
if [[ -z ${CAPI_BIN:-} ]]; then
  type -P go >/dev/null || fail "Install Go, or set CAPI_BIN as docs/lab.md describes."
  pinned_go mod download
fi
[[ ${1:-} != --check ]] || exit 0
[[ -n ${CAPI_BIN:-} ]] || fill cluster-api build_cluster_api "$(cksum <hack/cluster-api/go.mod)"
fill node unpack_node "${node_packages[*]}"
