#!/usr/bin/env bash
# Writes the release for IMAGE into a folder under DIST, and prints the clusterctl.yaml entry for it. The folder is a
# clusterctl repository, and also holds a plain manifest, a Helm chart and the Cluster API Operator's objects.
# shellcheck disable=SC2016 # the variables in single quotes are clusterctl's
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

image=${IMAGE:-$DEV_IMAGE}
reference='^[a-zA-Z0-9][a-zA-Z0-9._/:@-]*[a-zA-Z0-9_]$'
[[ $image =~ $reference ]] || fail "IMAGE is not an image reference: $image"
[[ $(csi_image) =~ $reference ]] || fail "CSI_IMAGE is not an image reference: $(csi_image)"
version=$(capkv_version)
IFS=. read -r major minor _ <<<"$version"
grep -q "major: $major, minor: $minor," metadata.yaml || fail "metadata.yaml lacks the series of version $version"

folder=$(release_folder)
rm -rf "$folder"
mkdir -p "$folder"

with_own_images() {
  sed -e "s|$DEV_IMAGE-csi|$(csi_image)|;t" -e "s|$DEV_IMAGE|$image|"
}

# Lets CAPKV_IMAGE_REPOSITORY replace all that precedes the last slash of each container's image.
with_repository_variable() {
  sed -E 's,(image: ("\$\{[A-Z_]+:=)?)([a-zA-Z0-9][^ "]*)/,\1${CAPKV_IMAGE_REPOSITORY:=\3}/,'
}

write_manifests() {
  # Only a release switches the fleet's CCM on, so that no upgrade stops it for want of a variable.
  kubectl kustomize config/default | with_own_images | sed 's/^  replicas: 0$/  replicas: 1 # of the fleet/' >"$folder/capkv.yaml"
  # The provider finds the add-ons' images itself unless it is told otherwise, or the CSI image has a name of its own.
  if [[ -n ${CSI_IMAGE:-} ]]; then
    sed -i "/name: CAPKV_CSI_IMAGE\$/{n;s|value: .*|value: $CSI_IMAGE|}" "$folder/capkv.yaml"
  fi
  kubectl kustomize config/monitoring >"$folder/capkv-monitoring.yaml"
  kubectl kustomize config/live-resize >"$folder/capkv-live-resize.yaml"
}

write_clusterctl_repository() {
  local template
  with_repository_variable <"$folder/capkv.yaml" | sed -E \
    -e 's/replicas: 1 # of the fleet/replicas: ${CAPKV_FLEET_REPLICAS:=1}/' \
    -e '/name: CAPKV_IMAGE_REPOSITORY$/{n;s/value: .*/value: ${CAPKV_IMAGE_REPOSITORY:=""}/}' \
    >"$folder/infrastructure-components.yaml"
  cp metadata.yaml "$folder"
  for template in templates/*.yaml; do
    with_own_images <"$template" | with_repository_variable >"$folder/${template##*/}"
  done
}

# The Operator reads the components from a ConfigMap that is named after the version, so it needs no registry.
write_operator_objects() {
  local label=capk.cluster.x-k8s.io/components
  cat >"$folder/capkv-operator.yaml" <<END
$(cat config/default/namespace.yaml)
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: v$version
  namespace: capk-system
  labels: {$label: capkv}
data:
  metadata: |
$(sed 's/^/    /' metadata.yaml)
  components: |
$(sed 's/^/    /' "$folder/infrastructure-components.yaml")
---
apiVersion: operator.cluster.x-k8s.io/v1alpha2
kind: InfrastructureProvider
metadata:
  name: kubevirt
  namespace: capk-system
spec:
  version: v$version
  fetchConfig:
    selector:
      matchLabels: {$label: capkv}
END
}

write_chart() {
  cp -r config/chart "$folder/capkv"
  printf 'version: %s\nappVersion: "%s"\n' "$version" "$version" >>"$folder/capkv/Chart.yaml"
  cp "$folder"/capkv{,-monitoring,-live-resize}.yaml "$folder/capkv"
  tar -C "$folder" --owner=0 --group=0 --remove-files -czf "$folder/capkv-$version.tgz" capkv
}

# Every image that capkv or one of its add-ons may run, for copying into a closed network.
write_image_list() {
  grep -rhoP '^[ -]*image: \K\S+/\S+$' config --include='*.yaml' | with_own_images | sort -u >"$folder/images.txt"
}

write_manifests
write_clusterctl_repository
write_operator_objects
write_chart
write_image_list

cat <<END
# The release runs the image $image. Add this to ~/.config/cluster-api/clusterctl.yaml:
providers:
- name: kubevirt
  type: InfrastructureProvider
  url: '${folder//\'/\'\'}/infrastructure-components.yaml'
END
