#!/usr/bin/env bash
# Writes a clusterctl repository for IMAGE under DIST, and prints the clusterctl.yaml entry for it.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

image=${IMAGE:-$DEV_IMAGE}
reference='^[a-zA-Z0-9][a-zA-Z0-9._/:@-]*[a-zA-Z0-9_]$'
[[ $image =~ $reference ]] || fail "IMAGE is not an image reference: $image"
[[ $(csi_image) =~ $reference ]] || fail "CSI_IMAGE is not an image reference: $(csi_image)"
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
IFS=. read -r major minor _ <<<"$version"
grep -q "major: $major, minor: $minor," metadata.yaml || fail "metadata.yaml lacks the series of version $version"

folder=$(realpath --canonicalize-missing "${DIST:-dist}/infrastructure-kubevirt/v$version")
rm -rf "$folder"
mkdir -p "$folder"
# shellcheck disable=SC2016 # variables of clusterctl's
kubectl kustomize config/default | sed -e 's/^  replicas: 0$/  replicas: ${CAPKV_FLEET_REPLICAS:=0}/' \
  -e 's/- --image=\(.*\)/- --image=${CAPKV_IMAGE:=\1}/' -e 's/- --csi-image=\(.*\)/- --csi-image=${CAPKV_CSI_IMAGE:=\1}/' \
  >"$folder/infrastructure-components.yaml"
cp metadata.yaml templates/*.yaml "$folder"
sed -i -e "s|$DEV_IMAGE-csi|$(csi_image)|;t" -e "s|$DEV_IMAGE|$image|" "$folder"/*.yaml

cat <<END
# The release runs the image $image. Add this to ~/.config/cluster-api/clusterctl.yaml:
providers:
- name: kubevirt
  type: InfrastructureProvider
  url: '${folder//\'/\'\'}/infrastructure-components.yaml'
END
