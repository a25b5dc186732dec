#!/usr/bin/env bash
# Usage: sshd.sh FOLDER, in a guest's network namespace and a new mount namespace.
# Runs the real sshd with FOLDER's passwd and authorized_keys, and FOLDER/run as /run/cluster-api.
set -euo pipefail
folder=$1
mkdir -p /run/cluster-api "$folder/run"
ssh-keygen -q -t ed25519 -N '' -f "$folder/host-key"
mount --bind "$folder/run" /run/cluster-api
mount --bind "$folder/passwd" /etc/passwd
echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
# As the account itself, so that sshd need not change user, which it cannot in a lab without root.
exec unshare --user --map-user=1000 --map-group=1000 "$(realpath "$(type -P sshd)")" -D -e -f /dev/null -h "$folder/host-key" \
  -o AuthorizedKeysFile="$folder/authorized_keys" -o StrictModes=no -o PidFile=none
