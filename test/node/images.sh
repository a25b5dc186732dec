#!/usr/bin/env bash
# Usage: images.sh FOLDER [VARIABLE=VALUE...]. Gives the machine image in FOLDER the container images that kubeadm
# and the demo ask for, and the settings that containerd needs for them. A machine with the CSI driver or Flannel gets their images too.
set -euo pipefail
folder=$1
environment=$(printf '"%s",' PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "${@:2}")
packages=$(dirname "$0")/../../.tools/node
web=localhost/lab/web:1
csi=localhost/capkv:dev-csi
registrar=$(grep -o '[^ ]*/csi-node-driver-registrar:.*' "$(dirname "$0")/../../config/csi-node/driver.yaml")
flannel=$(grep -o '[^ ]*/flannel:.*' "$(dirname "$0")/../../config/network/flannel.yaml")

# Containers see only /usr, so these may not be links through /etc/alternatives.
mkdir -p "$folder/usr/local/sbin"
for name in {ip,ip6}tables{,-restore,-save}; do
  ln -s ../../sbin/xtables-nft-multi "$folder/usr/local/sbin/$name"
done

# Containers see the node's /usr, so an image needs only a command. That saves each node half a gigabyte.
# A sandbox does not see it, and gets a static busybox.
mkdir "$folder/images"
layer=$(mktemp -d -p "$folder")
cp "$packages/usr/bin/busybox" "$layer"
ln -s usr/bin usr/lib usr/lib64 usr/sbin "$layer"
# Without these names nft lists protocols by number. A restarted kube-proxy then takes its Services for stale, and drops them.
mkdir "$layer/etc"
printf '%s\n' 'tcp 6' 'udp 17' 'sctp 132' >"$layer/etc/protocols"
tar -C "$layer" -cf "$folder/images/layer.tar" .
rm -r "$layer"
digest=$(sha256sum <"$folder/images/layer.tar")

images=("$web")
[[ ! -e $folder/usr/local/libexec/capkv-csi ]] || images+=("$csi" "$registrar")
[[ ! -e $folder/usr/local/libexec/flanneld ]] || images+=("$flannel")
manifest=()
# During an upgrade, a node runs images of both versions.
kubernetes_images=$(for kubeadm in "$(type -P kubeadm)" "$packages/../older-kubernetes/bin/kubeadm"; do
  [[ ! -x $kubeadm ]] || "$kubeadm" config images list --kubernetes-version "$("$kubeadm" version -o short)"
done)
for image in $kubernetes_images "${images[@]}"; do
  case $image in
  */pause:*)
    command='["/busybox", "sleep", "2147483647"]'
    sed -i "s|PAUSE_IMAGE|$image|" "$folder/etc/containerd/config.toml"
    ;;
  */coredns:*) command='["coredns"]' ;;
  */flannel:*) command='["flanneld"]' ;;
  "$web") command='["serve", "8080"]' ;;
  "$csi") command='["capkv-csi"]' ;;
  "$registrar") command='["csi-node-driver-registrar"]' ;;
  *) command='[]' ;;
  esac
  config=${#manifest[@]}.json
  cat >"$folder/images/$config" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "author": "$image",
 "config": {"Entrypoint": $command, "Env": [${environment%,}]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]}}
END
  manifest+=("{\"Config\": \"$config\", \"RepoTags\": [\"$image\"], \"Layers\": [\"layer.tar\"]}")
done
(IFS=,; echo "[${manifest[*]}]") >"$folder/images/manifest.json"
(cd "$folder/images" && tar -cf ../etc/containerd/images.tar -- *)
rm -r "$folder/images"

"$packages/usr/bin/ctr" oci spec | python3 -c '
import json, sys
spec = json.load(sys.stdin)
spec["mounts"].append({"destination": "/usr", "source": "/usr", "type": "bind", "options": ["rbind", "ro"]})
del spec["process"]["rlimits"]
json.dump(spec, sys.stdout)' >"$folder/etc/containerd/container.json"
