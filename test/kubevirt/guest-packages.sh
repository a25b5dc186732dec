#!/usr/bin/env bash
# Usage: guest-packages.sh FOLDER. Installs a guest's packages in FOLDER/root, and the tools that make its disk.
set -euo pipefail
# shellcheck source=test/kubevirt/debian.sh
source "$(dirname "$0")/debian.sh"

echo "Installing a guest's packages into .tools; this takes some minutes" >&2
mkdir -p "$1"
bootstrap essential "$1/root" busybox-static cloud-init containerd containernetworking-plugins dbus dosfstools e2fsprogs fdisk \
  iproute2 iptables kmod linux-image-cloud-amd64 mtools nftables openssh-server procps qemu-guest-agent runc sudo \
  syslinux syslinux-common systemd-sysv tiny-initramfs udev
