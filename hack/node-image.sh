#!/usr/bin/env bash
# Usage: node-image.sh VERSION FOLDER. Makes a node image for x86-64: Debian 13 with cloud-init, containerd and this
# version of Kubernetes. That comes from conda-forge, unless KUBERNETES_BIN names a folder with kubeadm and kubelet.
# FOLDER gets the disk, and a Dockerfile that makes a container disk of it.
set -euo pipefail
version=v${1#v} folder=$(realpath --canonicalize-missing "$2")
kubernetes=${KUBERNETES_BIN:+$(realpath "$KUBERNETES_BIN")}
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/node-image/debian.sh
source hack/node-image/debian.sh

install_kubernetes() {
  CONDA_FOLDER=$1 conda_install "kubernetes-server=${version#v}"
}

[[ $version =~ ^v[0-9]+\.[0-9]+\.[0-9]+$ ]] || fail "Give a version of Kubernetes, such as KUBERNETES_VERSION=v$KUBERNETES_RELEASE."
IFS=. read -r _ minor _ <<<"$version"
((minor >= 32)) || fail "Before 1.32, kubeadm needs programs that this image lacks."
((EUID == 0)) || fail "Making a node image needs root."
if [[ -z $kubernetes ]]; then
  fill "kubernetes-$version" "$version" install_kubernetes
  kubernetes=$TOOLS/kubernetes-$version/bin
fi
found=$("$kubernetes/kubeadm" version -o short)
[[ $found == "$version" ]] || fail "$kubernetes has Kubernetes $found, not $version."

get_image_tools
mkdir -p "$folder"
work=$(mktemp -d -p "$folder")
trap 'rm -rf "$work"' EXIT
make_node_root "$work/root" "$kubernetes"
write_node_disk "$work/root" "$folder/disk.img"
printf 'FROM scratch\nCOPY --chown=107:107 disk.img /disk/\n' >"$folder/Dockerfile"
echo "Now: docker build -t REGISTRY/node:$version $folder && docker push REGISTRY/node:$version"
