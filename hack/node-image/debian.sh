# shellcheck shell=bash
# Makes file systems of Debian 13, and node images from them. Source it after hack/lib.sh. It needs root, but mounts no disk.

image_packages=(debian-archive-keyring e2fsprogs libcap2-bin mmdebstrap qemu-utils)
node_image_packages=(busybox-static ca-certificates cloud-guest-utils cloud-init containerd containernetworking-plugins dbus
  dosfstools e2fsprogs fdisk iproute2 iptables kmod linux-image-cloud-amd64 mtools nftables openssh-server procps
  qemu-guest-agent runc sudo syslinux syslinux-common systemd-resolved systemd-sysv systemd-timesyncd tiny-initramfs udev xfsprogs)
# What the kernel needs to find its root. A volume with no disk in its VM's spec is on SATA.
boot_modules=virtio_blk,ahci,sd_mod

unpack_image_tools() {
  debian_unpack "$1" "${image_packages[@]}"
}

get_image_tools() {
  fill image-tools "${image_packages[*]}" unpack_image_tools
}

# Runs one of those programs, with its libraries.
image_tool() {
  local folder=$TOOLS/image-tools
  PATH=$folder/usr/bin:$folder/usr/sbin:$folder/sbin:$PATH \
    LD_LIBRARY_PATH=$folder/usr/lib/x86_64-linux-gnu:$folder/lib/x86_64-linux-gnu "$@"
}

# Usage: bootstrap VARIANT FOLDER PACKAGE... Its mounts end with its own mount namespace.
bootstrap() {
  local variant=$1 folder=$2
  shift 2
  PATH=$TOOLS/image-tools/usr/bin:$PATH unshare --mount mmdebstrap --quiet --mode=root --variant="$variant" --include="$*" \
    --keyring="$TOOLS/image-tools/usr/share/keyrings/debian-archive-keyring.gpg" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,locale,man}'/*' trixie "$folder" </dev/null
}

install_node_packages() {
  echo "Installing a node's packages into .tools; this takes some minutes" >&2
  mkdir -p "$1"
  bootstrap essential "$1/root" "${node_image_packages[@]}"
}

# Usage: inside ROOT COMMAND...
inside() {
  unshare --root="$1" --pid --fork --mount-proc env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin "${@:2}"
}

# Usage: make_node_root ROOT KUBERNETES, where the second is a folder with kubeadm and kubelet.
make_node_root() {
  local root=$1 kubernetes=$2 pause
  fill node-image-packages "${node_image_packages[*]}" install_node_packages
  cp -a "$TOOLS/node-image-packages/root" "$root"
  cp -rT hack/node-image/root "$root"
  install -t "$root/usr/local/bin" "$kubernetes"/{kubeadm,kubelet}
  # Network plugins look for the standard programs here, and add their own.
  mkdir -p "$root"/{opt/cni,etc/kubernetes/manifests}
  cp -r "$root/usr/lib/cni" "$root/opt/cni/bin"
  pause=$("$kubernetes/kubeadm" config images list --kubernetes-version "$("$kubernetes/kubeadm" version -o short)" | grep /pause:)
  sed -i "s|PAUSE_IMAGE|$pause|" "$root/etc/containerd/config.toml"
  inside "$root" systemctl --quiet enable systemd-networkd kubelet
  # A node is replaced, not updated.
  inside "$root" systemctl --quiet mask apt-daily{,-upgrade}.timer
  # Nothing of the machine that builds it stays, and each node gets an identity of its own.
  rm -f "$root"/etc/ssh/ssh_host_* "$root"/etc/{hostname,resolv.conf} "$root/var/lib/dbus/machine-id"
  ln -s ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
  truncate --size 0 "$root/etc/machine-id"
}

# Usage: write_node_disk ROOT DISK [KERNEL-ARGUMENT...]. A BIOS boots it. The root's own tools write most of it.
write_node_disk() {
  local root=$1 disk=$2 uuid=00000000-0000-4000-8000-000000000001 kernel
  kernel=$(ls "$root/usr/lib/modules")
  inside "$root" mktirfs -o /boot/initrd --include-modules="$boot_modules" --microcode=no --auto-modules=no "$kernel"
  cat >"$root/boot/syslinux.cfg" <<END
default linux
label linux
kernel vmlinuz
append initrd=initrd root=UUID=$uuid rw console=ttyS0 quiet ${*:3}
END

  # The first 64 MiB hold the partition table and a FAT partition with the kernel. The root follows.
  truncate --size 4G "$root/disk"
  printf '1MiB,63MiB,e,*\n64MiB,,83\n' | inside "$root" sfdisk --quiet /disk
  inside "$root" dd if=/usr/lib/syslinux/mbr/mbr.bin of=/disk conv=notrunc status=none
  inside "$root" mkfs.vfat -C -h 2048 /fat $((63 * 1024)) >/dev/null
  inside "$root" mcopy -i /fat "/boot/vmlinuz-$kernel" ::vmlinuz
  inside "$root" mcopy -i /fat /boot/{initrd,syslinux.cfg} ::
  inside "$root" syslinux /fat
  inside "$root" dd if=/fat of=/disk bs=1M seek=1 conv=notrunc status=none
  rm "$root/fat"
  mv "$root/disk" "$disk.raw"
  image_tool mke2fs -q -t ext4 -U $uuid -E offset=$((64 * 1024 * 1024)),lazy_itable_init=0 -d "$root" "$disk.raw" 4032M
  image_tool qemu-img convert -f raw -O qcow2 "$disk.raw" "$disk"
  rm "$disk.raw"
}
