#!/usr/bin/env bash
# Usage: power-on.sh IMAGE CONFIG-DRIVE CGROUP POD-SUBNET-NUMBER [DISK], in the node's network namespace.
# Gives a node its other namespaces and its root, and runs its init. Killing this process switches it off.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
image=$1 drive=$2 cgroup=$3 subnet=$4 disk=${5:-}
# shellcheck source=test/node/cgroups.sh
source "$here/cgroups.sh"

if (($$ != 1)); then
  while read -r parent; do
    mkdir -p "$parent/$cgroup"
    for file in cpuset.cpus cpuset.mems; do
      if [[ -f $parent/tasks && -f $parent/$file ]]; then
        tee "$parent/${cgroup%/*}/$file" <"$parent/$file" >/dev/null
        tee "$parent/$cgroup/$file" <"$parent/$file" >/dev/null
      fi
    done
    echo 0 >"$parent/$cgroup/cgroup.procs"
  done < <(own_cgroups)
  exec unshare --mount --uts --ipc --cgroup --pid --fork --kill-child "$0" "$@"
fi

root=$drive.root
mkdir -p "$root" ${disk:+"$disk"}
if [[ $disk ]]; then mount --bind "$disk" "$root"; else mount -t tmpfs disk "$root"; fi
cd "$root"
if [[ ! -d etc ]]; then
  mkdir -p dev proc root run sys tmp usr var/{lib/cloud/seed,log,tmp} .usr/{changes,work} .host
  cp -r "$image/etc" .
  cp -r "$drive" var/lib/cloud/seed/config_drive
  ln -s usr/bin usr/lib usr/lib64 usr/sbin .
  ln -s ../run var/run
fi
mount -t overlay usr -o "lowerdir=$image/usr:$here/../../.tools/node/usr:/usr,upperdir=.usr/changes,workdir=.usr/work" usr
mount -t tmpfs run run

# No disks, and no kernel log.
mount -t tmpfs -o mode=755 dev dev
mkdir dev/{pts,shm}
cp -a /dev/{null,zero,full,random,urandom,tty} dev
ln -s null dev/kmsg
ln -s pts/ptmx /proc/self/fd dev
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
mount -t tmpfs cgroup sys/fs/cgroup
for controller in $(controllers); do
  mkdir "sys/fs/cgroup/$controller"
  mount -t cgroup -o "$controller" cgroup "sys/fs/cgroup/$controller"
  [[ $controller != *,* ]] || for name in ${controller//,/ }; do ln -s "$controller" "sys/fs/cgroup/$name"; done
done

pivot_root . .host
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
hash -r
umount --lazy /.host
mount --make-rshared /
exec env -i PATH="$PATH" HOME=/root /usr/local/sbin/init "$subnet"
