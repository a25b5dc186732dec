#!/usr/bin/env bash
# Usage: power-on.sh IMAGE SEED CGROUP POD-SUBNET [DISK], in the node's network namespace.
# Gives a node its other namespaces and its root, and runs its init. The files of the folder SEED are added to a
# new root. Killing this process switches the node off.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
image=$1 seed=$2 cgroup=$3 subnet=$4 disk=${5:-}
# shellcheck source=test/node/cgroups.sh
source "$here/cgroups.sh"

# This script runs three times. Only the node's own process 1 may enter its cgroup, or under v2 the kubelet
# would get no controllers.
if (($$ != 1)); then
  exec unshare --mount --uts --ipc --pid --fork --kill-child "$0" "$@"
elif [[ -z ${IN_CGROUP:-} ]]; then
  enter_cgroup "$cgroup"
  IN_CGROUP=1 exec unshare --cgroup "$0" "$@"
fi

root=$seed.root
mkdir -p "$root" ${disk:+"$disk"}
if [[ $disk ]]; then mount --bind "$disk" "$root"; else mount -t tmpfs disk "$root"; fi
cd "$root"
if [[ ! -d etc ]]; then
  mkdir -p dev proc root run sys tmp usr var/{lib,log,tmp} .usr/{changes,work} .host
  cp -r "$image/etc" .
  cp -rT "$seed" .
  ln -s usr/bin usr/lib usr/lib64 usr/sbin .
  ln -s ../run var/run
fi
mount -t overlay usr -o "lowerdir=$image/usr:$here/../../.tools/node/usr:/usr,upperdir=.usr/changes,workdir=.usr/work" usr
mount -t tmpfs run run

# No kernel log, and no disks but those that are plugged into the folder that the file SEED.devices names.
devices=
[[ ! -f $seed.devices ]] || devices=$(<"$seed.devices")
if [[ $devices ]]; then mount --bind "$devices/dev" dev; else mount -t tmpfs -o mode=755 dev dev; fi
mkdir -p dev/{pts,shm}
cp -a --remove-destination /dev/{null,zero,full,random,urandom,tty} dev
ln -sf null dev/kmsg
ln -sf pts/ptmx /proc/self/fd dev
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts

# The kubelet sets these for the whole machine unless it finds them already so.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  echo "${setting#*=}" >run/setting
  mount --bind run/setting "proc/sys/${setting%=*}"
  rm run/setting
done

mount -t sysfs -o ro sysfs sys
[[ ! $devices ]] || mount --bind "$devices/block" sys/block
mount_cgroups sys/fs/cgroup

pivot_root . .host
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
hash -r
umount --lazy /.host
mount --make-rshared /
exec env -i PATH="$PATH" HOME=/root /usr/local/sbin/init "$subnet"
