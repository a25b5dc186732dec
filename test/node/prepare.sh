#!/usr/bin/env bash
# Usage: prepare.sh FOLDER KUBERNETES-VERSION WEB-IMAGE PROGRAM...
# Makes the nodes' machine image in FOLDER: the files of root/, the programs, and the container images.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$1 version=$2 web=$3
shift 3
packages=$here/../../.tools/node

cp -rT "$here/root" "$folder"
cp -r /etc/alternatives "$folder/etc"
mkdir -p "$folder"/{images,usr/lib/modules,usr/local/libexec}
for program; do
  cp "$(type -P "$program")" "$folder/usr/local/libexec"
  [[ -e $folder/usr/local/bin/${program##*/} ]] || ln -s "../libexec/${program##*/}" "$folder/usr/local/bin"
done

# Containers see the node's /usr, so an image needs only a command. That saves each node half a gigabyte.
# A sandbox does not see it, and gets a static busybox.
layer=$(mktemp -d -p "$folder")
cp "$packages/usr/bin/busybox" "$layer"
ln -s usr/bin usr/lib usr/lib64 usr/sbin "$layer"
tar -C "$layer" -cf "$folder/images/layer.tar" .
rm -r "$layer"
digest=$(sha256sum <"$folder/images/layer.tar")

manifest=()
for image in $(kubeadm config images list --kubernetes-version "$version") "$web"; do
  case $image in
  */pause:*)
    command='["/busybox", "sleep", "2147483647"]'
    sed -i "s|PAUSE_IMAGE|$image|" "$folder/etc/containerd/config.toml"
    ;;
  */coredns:*) command='["/bin/sh", "-c", "exec capkv-lab serve 8080 8181"]' ;;
  "$web") command='["capkv-lab", "serve", "8080"]' ;;
  *) command='[]' ;;
  esac
  config=${#manifest[@]}.json
  cat >"$folder/images/$config" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "author": "$image",
 "config": {"Entrypoint": $command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]}}
END
  manifest+=("{\"Config\": \"$config\", \"RepoTags\": [\"$image\"], \"Layers\": [\"layer.tar\"]}")
done
(IFS=,; echo "[${manifest[*]}]") >"$folder/images/manifest.json"
(cd "$folder/images" && tar -cf ../etc/containerd/images.tar -- *)
rm -r "$folder/images"
