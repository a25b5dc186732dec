# shellcheck shell=bash
# Each node gets a child of this process's own cgroup, in every cgroup v1 hierarchy that has a controller.

controllers() {
  sed -nE '/name=/d; s/^[0-9]+:([^:]+):.*/\1/p' /proc/self/cgroup
}

own_cgroups() {
  sed -nE '/name=/d; s|^[0-9]+:([^:]+):(.*)|/sys/fs/cgroup/\1\2|p' /proc/self/cgroup
}
