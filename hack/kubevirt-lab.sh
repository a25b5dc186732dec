#!/usr/bin/env bash
# Makes the image layers of the KubeVirt lab in .tools/layers, each again only when its inputs change.
# With --check it only tells whether KUBEVIRT_BIN is complete.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/node-image/debian.sh
source hack/node-image/debian.sh

kubevirt_programs=(virt-{operator,api,controller,exportproxy,handler,chroot,launcher,launcher-monitor,tail}
  libvirt-hook-client container-disk)
kubevirt_files=(kubevirt-operator.yaml node-labeller.sh qemu qemu.conf virtqemud.conf)
cdi_programs=(cdi-{operator,apiserver,controller,importer,uploadproxy})

check_folder() {
  local file missing=()
  for file in "${kubevirt_programs[@]}" "${kubevirt_files[@]}" "${cdi_programs[@]}" cdi-operator.yaml; do
    [[ -n ${KUBEVIRT_BIN:-} && -f $KUBEVIRT_BIN/$file ]] || missing+=("$file")
  done
  ((${#missing[@]} == 0)) || fail "KUBEVIRT_BIN must name a folder with the files of KubeVirt 1.9 and CDI. These are missing:
$(printf '  %s\n' "${missing[@]}")
docs/kubevirt-lab.md says where each is in their releases."
}

# Each of these functions fills the root folder of one layer.

kubevirt() {
  local root=$1
  (cd "$KUBEVIRT_BIN" && install -D -t "$root/usr/bin" "${kubevirt_programs[@]}")
  install -D -t "$root/usr/libexec" "$KUBEVIRT_BIN/node-labeller.sh"
  install -D -m 644 -t "$root/etc/libvirt" "$KUBEVIRT_BIN"/{qemu,virtqemud}.conf
  install -D -t "$root/etc/libvirt/hooks" "$KUBEVIRT_BIN/qemu"
  chown -R 107:107 "$root/etc/libvirt/hooks"
  image_tool setcap cap_net_bind_service=+ep "$root/usr/bin/virt-launcher-monitor"
}

cdi() {
  (cd "$KUBEVIRT_BIN" && install -D -t "$1/usr/bin" "${cdi_programs[@]}")
}

# A container disk is one file in /disk that QEMU's user owns.
container_disk() {
  local script=$1 root=$2
  mkdir "$root/disk"
  "test/kubevirt/$script" "$root/disk/disk.img"
  chown -R 107:107 "$root/disk"
}

recipe() {
  hack/node-image.sh "$KUBERNETES_RELEASE" "$1/disk" >/dev/null
  rm "$1/disk/Dockerfile"
  chown -R 107:107 "$1/disk"
}

one_program() {
  local file=$1 name=$2 root=$3
  install "$file" "$root/$name"
}

# In a guest a container sees the guest's /usr, and by these links can run its programs.
links() {
  ln -s usr/bin usr/lib usr/lib64 usr/sbin "$1"
}

# Usage: pack FUNCTION [ARGUMENT...] FOLDER. Writes FOLDER/layer.tar and its digest.
pack() {
  local folder=${*: -1}
  echo "Making the layer ${folder##*/}" >&2
  mkdir -p "$folder/root"
  "${@:1:$#-1}" "$folder/root"
  tar --create --xattrs --xattrs-include=security.capability --numeric-owner -C "$folder/root" . |
    tee "$folder/layer.tar" | sha256sum | cut -d' ' -f1 >"$folder/digest"
  rm -rf "$folder/root"
}

# Usage: layer NAME INPUTS FUNCTION [ARGUMENT...]
layer() {
  local name=$1 inputs=$2
  shift 2
  fill "layers/$name" "$inputs" pack "$@"
}

# Tells apart the contents of files and folders.
checksum() {
  find -L "$@" -type f -exec cat {} + | cksum
}

check_folder
[[ ${1:-} != --check ]] || exit 0
KUBEVIRT_BIN=$(realpath "$KUBEVIRT_BIN")
capi=${CAPI_BIN:-$TOOLS/cluster-api} metallb=${METALLB_BIN:-$TOOLS/metallb}
get_image_tools

layer system "$(checksum test/kubevirt/system*)" test/kubevirt/system.sh
layer kubevirt "$(checksum "${kubevirt_programs[@]/#/$KUBEVIRT_BIN/}" "${kubevirt_files[@]/#/$KUBEVIRT_BIN/}")" kubevirt
layer cdi "$(checksum "${cdi_programs[@]/#/$KUBEVIRT_BIN/}")" cdi
layer idle "$(checksum test/kubevirt/idle*)" container_disk idle.sh
node_inputs=$(checksum hack/node-image test/kubevirt/guest* test/node/{images.sh,root} "$capi/etcd" "$TOOLS/bin/kubeadm")${FLANNEL_BIN:+ DNS}
OLDER_KERNEL=1 layer older-kernel "$node_inputs" container_disk guest.sh
layer node "$node_inputs" container_disk guest.sh
layer recipe "$(checksum hack/node-image{,.sh}) $KUBERNETES_RELEASE" recipe
layer pause "$(checksum "$TOOLS/node/usr/bin/busybox")" one_program "$TOOLS/node/usr/bin/busybox" busybox
for name in cluster-api-controller kubeadm-bootstrap-controller kubeadm-control-plane-controller; do
  layer "$name" "$(checksum "$capi/$name")" one_program "$capi/$name" manager
done
for name in controller speaker; do
  layer "$name" "$(checksum "$metallb/$name")" one_program "$metallb/$name" "$name"
done
layer links links links
given=()
[[ -z ${CSI_SIDECAR_BIN:-} ]] || given+=("$CSI_SIDECAR_BIN"/csi-{attacher,node-driver-registrar,provisioner,resizer,snapshotter})
[[ -z ${FLANNEL_BIN:-} ]] || given+=("$FLANNEL_BIN/flanneld")
[[ -z ${GO_CSI_BIN:-} ]] || given+=("$GO_CSI_BIN"/{kubevirt-csi-driver,livenessprobe})
for file in "${given[@]}"; do
  layer "${file##*/}" "$(checksum "$file")" one_program "$file" "${file##*/}"
done
layer capkv "$(checksum api ccm config csi provider runtime Cargo.* hack/{build-static,image-root}.sh)" hack/image-root.sh
