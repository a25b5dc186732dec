#!/bin/sh
# Usage: pod.sh ROOT PROGRAM COMMAND [ARGUMENT...], in a mount namespace of its own.
# Runs PROGRAM under the path COMMAND in ROOT, which holds the Pod's volumes and sees the host's libraries.
set -eu
root=$1 program=$2
shift 2

for folder in /dev /lib /lib64 /proc /usr; do
  [ -e "$folder" ] || continue
  mkdir -p "$root$folder"
  mount --rbind "$folder" "$root$folder"
done
mkdir -p "$root$(dirname "$1")" "$root/tmp"
touch "$root$1"
mount --bind "$program" "$root$1"
exec unshare --root="$root" "$@"
