#!/usr/bin/env bash
# Usage: [OLDER_KERNEL=1] guest.sh DISK, from the repository's root. Makes the lab's node image: that of hack/node-image.sh, with
# Kubernetes' container images in it, and tuned for software emulation.
set -euo pipefail
disk=$1
# shellcheck source=hack/lib.sh
source hack/lib.sh
# shellcheck source=hack/node-image/debian.sh
source hack/node-image/debian.sh

work=$(mktemp -d -p "$(dirname "$disk")")
trap 'rm -rf "$work"' EXIT
root=$work/root
make_node_root "$root" "$TOOLS/bin"

install -D -t "$root/usr/local/libexec" "$TOOLS/bin/kubeadm" ${FLANNEL_BIN:+"$TOOLS/bin/coredns"}
rm "$root"/{usr/local/bin/kubeadm,etc/resolv.conf}
cp -rT test/kubevirt/guest "$root"
cp -r test/node/root/etc/{kubelet.d,resolv.conf} "$root/etc"
cp test/node/root/usr/local/bin/coredns "$root/usr/local/bin"
install -t "$root/usr/local/bin" "$TOOLS"/bin/kube-{apiserver,controller-manager,proxy,scheduler} "${CAPI_BIN:-$TOOLS/cluster-api}/etcd"
test/node/images.sh "$root" GOGC=400 GOMAXPROCS=1

# Under emulation each process takes a second or more to start, so a guest runs only what a node needs.
# containerd waits for kubeadm.
inside "$root" systemctl --quiet disable containerd
inside "$root" systemctl --quiet mask {dpkg-db-backup,e2scrub_all,fstrim,systemd-tmpfiles-clean}.timer \
  e2scrub_reap getty{.target,-static} kmod-static-nodes ldconfig modprobe@ sshd-keygen xfs_scrub_all.timer \
  {dev-hugepages,dev-mqueue,sys-kernel-debug,sys-kernel-tracing}.mount proc-sys-fs-binfmt_misc.automount \
  systemd-{binfmt,hwdb-update,journal-catalog-update,journal-flush,logind,network-generator,networkd-persistent-storage} \
  systemd-{random-seed,remount-fs,resolved,sysusers,timesyncd,tmpfiles-setup-dev,tmpfiles-setup-dev-early} \
  systemd-{udev-load-credentials,update-done}
rm "$root"/usr/lib/systemd/system-generators/systemd-*

# Hardening is slow under emulation, and this guest has nothing to protect.
unhardened=(mitigations=off clearcpuid=smap nokaslr norandmaps rodata=off init_on_alloc=0 hardened_usercopy=off
  randomize_kstack_offset=off audit=0 apparmor=0 selinux=0 cryptomgr.notests nowatchdog)
# So are fine timers, preemption, and a fifth level of page tables.
plain=(highres=off preempt=none no5lvl nopku)

# Linux keeps room for hot-plugged CPUs only under a hypervisor that it recognises, and it does not recognise emulation.
# Debian 12's kernel can still be told to.
if [[ -n ${OLDER_KERNEL:-} ]]; then
  image_tool unshare --mount mmdebstrap --quiet --mode=root --variant=extract --include=linux-image-cloud-amd64 \
    --keyring="$TOOLS/image-tools/usr/share/keyrings/debian-archive-keyring.gpg" bookworm "$work/older" </dev/null
  rm -r "$root"/usr/lib/modules/*
  mv "$work"/older/lib/modules/* "$root/usr/lib/modules"
  mv "$work"/older/boot/vmlinuz-* "$root/boot"
  inside "$root" depmod "$(ls "$root/usr/lib/modules")"
  boot_modules=virtio_pci,virtio_blk
  sed -i s/base_slice_ns/min_granularity_ns/ "$root/usr/local/sbin/prepare-node"
  plain+=(possible_cpus=4)
fi
write_node_disk "$root" "$disk" "${unhardened[@]}" "${plain[@]}"
