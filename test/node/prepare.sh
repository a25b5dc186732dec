#!/usr/bin/env bash
# Usage: prepare.sh FOLDER PROGRAM...
# Makes the nodes' machine image in FOLDER: the files of root/, the programs, and the container images.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$1
shift

cp -rT "$here/root" "$folder"
cp -r /etc/alternatives "$folder/etc"
# The cloud-init of Debian 13 does not start without these.
install -D -m 644 -t "$folder/etc/ssl/certs" /etc/ssl/certs/ca-certificates.crt
mkdir -p "$folder"/usr/{lib/modules,local/libexec}
for program; do
  # For a program that is missing, cp then tells its name.
  cp "$(type -P "$program" || echo "$program")" "$folder/usr/local/libexec"
  [[ -e $folder/usr/local/bin/${program##*/} ]] || ln -s "../libexec/${program##*/}" "$folder/usr/local/bin"
done
"$here/images.sh" "$folder"
