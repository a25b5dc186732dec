#!/usr/bin/env bash
# Usage: system.sh FOLDER, from the repository's root. Makes the file system under KubeVirt's and CDI's programs: libvirt, QEMU and their tools.
set -euo pipefail
root=$1
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/node-image/debian.sh
source hack/node-image/debian.sh

bootstrap extract "$root" base-files bash coreutils dash findutils grep iproute2 ipxe-qemu libc-bin libnbd0 libsqlite3-0 \
  libvirt-clients libvirt-daemon libvirt-daemon-driver-qemu libvirt-daemon-log mount ncat nftables passt procps \
  qemu-system-x86 qemu-utils seabios sed tar util-linux xorriso
rm -rf "$root"/usr/share/{doc,locale,man} "${root:?}"/{dev,var/cache,var/lib/apt}/*
# libvirt would read the machine's firmware tables with this.
rm -f "$root/usr/sbin/dmidecode"
cp -rT test/kubevirt/system "$root"
# virt-handler follows this link from outside the container, so it must be relative.
rm -rf "$root/var/run"
ln -s ../run "$root/var/run"
install -d -o 107 -g 107 "$root/home/qemu"
