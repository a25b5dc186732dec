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
# Containers see only /usr, so these may not be links through /etc/alternatives.
for name in {ip,ip6}tables{,-restore,-save}; do
  ln -sf xtables-nft-multi "$root/usr/sbin/$name"
done
# Without it a worker's kubelet complains twice a second.
mkdir -p "$root/etc/kubernetes/manifests"
"$here/../node/images.sh" "$root" GOGC=400 GOMAXPROCS=1

# Under emulation each process takes a second or more to start, so a guest runs only what a node needs.
# containerd waits for kubeadm.
in_guest systemctl --quiet disable containerd
in_guest systemctl --quiet enable systemd-networkd kubelet
in_guest systemctl --quiet mask {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim,systemd-tmpfiles-clean}.timer \
  e2scrub_reap getty{.target,-static} kmod-static-nodes ldconfig modprobe@ sshd-keygen \
  {dev-hugepages,dev-mqueue,sys-kernel-debug,sys-kernel-tracing}.mount proc-sys-fs-binfmt_misc.automount \
  systemd-{binfmt,hwdb-update,journal-catalog-update,journal-flush,logind,network-generator,networkd-persistent-storage} \
  systemd-{random-seed,remount-fs,sysusers,tmpfiles-setup-dev,tmpfiles-setup-dev-early,udev-load-credentials,update-done}
rm "$root"/usr/lib/systemd/system-generators/systemd-*
rm -f "$root"/etc/ssh/ssh_host_* "$root/etc/hostname" "$root/var/lib/dbus/machine-id"
truncate --size 0 "$root"/etc/{machine-id,resolv.conf}

# A volume with no disk in its VM's spec is on SATA.
kernel=$(ls "$root/usr/lib/modules")
in_guest mktirfs -o /boot/initrd --include-modules=virtio_blk,ahci,sd_mod --microcode=no --auto-modules=no "$kernel"
uuid=00000000-0000-4000-8000-000000000001
# Hardening is slow under emulation, and this guest has nothing to protect.
unhardened=(mitigations=off clearcpuid=smap nokaslr norandmaps rodata=off init_on_alloc=0 hardened_usercopy=off
  randomize_kstack_offset=off audit=0 apparmor=0 selinux=0 cryptomgr.notests nowatchdog)
# So are fine timers, preemption, and a fifth level of page tables.
plain=(highres=off preempt=none no5lvl nopku)
cat >"$root/boot/syslinux.cfg" <<END
default linux
label linux
kernel vmlinuz
append initrd=initrd root=UUID=$uuid rw console=ttyS0 quiet ${unhardened[*]} ${plain[*]}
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
