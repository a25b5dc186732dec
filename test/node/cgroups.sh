# shellcheck shell=bash
# Where the lab makes its cgroups, under cgroup v1 and v2.

# What kubeadm asks of a node under cgroup v2.
V2_CONTROLLERS=(cpu cpuset memory pids)

is_cgroup_v2() {
  [[ -f /sys/fs/cgroup/cgroup.controllers ]]
}

v1_controllers() {
  sed -nE '/name=/d; s/^[0-9]+:([^:]+):.*/\1/p' /proc/self/cgroup
}

hands_down_controllers() {
  local controller
  for controller in "${V2_CONTROLLERS[@]}"; do
    grep -qw "$controller" "$1/cgroup.subtree_control" || return 1
  done
}

# Under v1, this process's own cgroup in each hierarchy that has a controller. Under v2 a cgroup that holds
# processes can hand no controllers down, so it is the nearest one above that does. The lab changes none of these.
parent_cgroups() {
  if ! is_cgroup_v2; then
    sed -nE '/name=/d; s|^[0-9]+:([^:]+):(.*)|/sys/fs/cgroup/\1\2|p' /proc/self/cgroup
    return
  fi
  local parent
  parent=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
  until hands_down_controllers "$parent"; do
    if [[ $parent == /sys/fs/cgroup ]]; then
      echo "No cgroup above this process hands down the controllers ${V2_CONTROLLERS[*]}." \
        "Run the command under: systemd-run --scope --property Delegate=yes" >&2
      return 1
    fi
    parent=${parent%/*}
  done
  echo "$parent"
}

# Usage: enter_cgroup LAB/NODE. Makes the node's cgroup below the lab's, and moves this process there.
enter_cgroup() {
  local parents parent lab node file
  parents=$(parent_cgroups)
  while read -r parent; do
    lab=$parent/${1%/*} node=$parent/$1
    mkdir -p "$node"
    if is_cgroup_v2; then
      hand_down_controllers "$lab"
    elif [[ -f $parent/cpuset.cpus ]]; then
      for file in cpuset.cpus cpuset.mems; do
        tee "$lab/$file" <"$parent/$file" >/dev/null
        tee "$node/$file" <"$parent/$file" >/dev/null
      done
    elif [[ -f $node/devices.deny && ${KVM:-0} != 1 ]]; then
      # Not even a privileged Pod may then open /dev/kvm.
      echo 'c 10:232 rw' >"$lab/devices.deny"
    fi
    echo 0 >"$node/cgroup.procs"
  done <<<"$parents"
}

hand_down_controllers() {
  sed -E 's/[a-z_]+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

# Usage: mount_cgroups FOLDER, as the only process in a node's cgroup namespace.
mount_cgroups() {
  local folder=$1 controller name
  if is_cgroup_v2; then
    mount -t cgroup2 cgroup "$folder"
    mkdir "$folder/init"
    echo 0 >"$folder/init/cgroup.procs"
    hand_down_controllers "$folder"
    return
  fi
  mount -t tmpfs cgroup "$folder"
  for controller in $(v1_controllers); do
    mkdir "$folder/$controller"
    mount -t cgroup -o "$controller" cgroup "$folder/$controller"
    [[ $controller != *,* ]] || for name in ${controller//,/ }; do ln -s "$controller" "$folder/$name"; done
  done
}
