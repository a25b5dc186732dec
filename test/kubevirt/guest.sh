#!/usr/bin/env bash
# Usage: guest.sh DISK. Makes the node image: Debian 13 with systemd, cloud-init and Kubernetes, on a disk that a BIOS boots.
# It mounts no disk, and runs the guest's own tools to write the disk.
set -euo pipefail
disk=$1
# shellcheck source=test/kubevirt/debian.sh
source "$(dirname "$0")/debian.sh"

work=$(mktemp -d -p "$(dirname "$disk")")
trap 'rm -rf "$work"' EXIT
root=$work/root
cp -a "$tools/guest-packages/root" "$root"
in_guest() {
  unshare --root="$root" --pid --fork --mount-proc env -i PATH=/usr/sbin:/usr/bin "$@"
}

cp -rT "$here/guest" "$root"
cp -r "$here/../node/root/etc/kubelet.d" "$root/etc"
for program in kube-{apiserver,controller-manager,proxy,scheduler} kubelet "${CAPI_BIN:-$tools/cluster-api}/etcd"; do
  install "$(type -P "$program")" "$root/usr/local/bin"
done
install -D "$(type -P kubeadm)" "$root/usr/local/libexec/kubeadm"
"$here/../node/images.sh" "$root" 400

# Only kubeadm starts containerd, so a guest that is no node boots sooner.
in_guest systemctl --quiet disable containerd
in_guest systemctl --quiet enable systemd-networkd kubelet
in_guest systemctl --quiet mask {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer e2scrub_reap \
  getty{.target,-static} ldconfig sshd-keygen systemd-{logind,hwdb-update,journal-catalog-update}
rm -f "$root"/etc/ssh/ssh_host_* "$root/etc/hostname" "$root/var/lib/dbus/machine-id"
truncate --size 0 "$root"/etc/{machine-id,resolv.conf}

kernel=$(ls "$root/usr/lib/modules")
in_guest mktirfs -o /boot/initrd --include-modules=virtio_blk --microcode=no --auto-modules=no "$kernel"
uuid=00000000-0000-4000-8000-000000000001
# Under emulation, guarding against the processor's flaws is slow and of no use.
cat >"$root/boot/syslinux.cfg" <<END
default linux
label linux
kernel vmlinuz
append initrd=initrd root=UUID=$uuid rw console=ttyS0 quiet mitigations=off nokaslr init_on_alloc=0 audit=0 apparmor=0 selinux=0 systemd.ssh_auto=no cryptomgr.notests nowatchdog module_blacklist=kvm
END

# The first 64 MiB hold the partition table and a FAT partition with the kernel. The root follows.
truncate --size 4G "$root/disk"
printf '1MiB,63MiB,e,*\n64MiB,,83\n' | in_guest sfdisk --quiet /disk
in_guest dd if=/usr/lib/syslinux/mbr/mbr.bin of=/disk conv=notrunc status=none
in_guest mkfs.vfat -C -h 2048 /fat $((63 * 1024)) >/dev/null
in_guest mcopy -i /fat "/boot/vmlinuz-$kernel" ::vmlinuz
in_guest mcopy -i /fat /boot/{initrd,syslinux.cfg} ::
in_guest syslinux /fat
in_guest dd if=/fat of=/disk bs=1M seek=1 conv=notrunc status=none
rm "$root/fat"
mv "$root/disk" "$work/disk"
image_tool mke2fs -q -t ext4 -U $uuid -E offset=$((64 * 1024 * 1024)),lazy_itable_init=0 -d "$root" "$work/disk" 4032M
image_tool qemu-img convert -f raw -O qcow2 "$work/disk" "$disk"
