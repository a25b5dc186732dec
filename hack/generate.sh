#!/usr/bin/env bash
# Writes the generated files: the CRDs and their reference from api/, the flags' reference, and the flavors and the ClusterClasses from templates/src/.
# With --check it writes nothing, and fails if any is stale.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/out/templates" "$work/out/config/crd" "$work/out/docs" "$work/src/templates"
cp -r config "$work/src"
cp -r templates/src "$work/src/templates"
# shellcheck disable=SC2016 # a variable of clusterctl's
kustomize build config/csi-node | sed 's/image: \(localhost.*\)/image: ${CAPKV_CSI_IMAGE:=\1}/' >"$work/src/templates/src/csi/objects/node.yaml"

# Kustomize drops quotes, after which a cluster named 123 or "no" would stop being a string.
quote_variables() {
  sed -E '/^ *(- )?(replicas|cores|storageClassName|[a-zA-Z]*[tT]imeoutSeconds):|CORES/! s/(: |- )(\$\{.*\})$/\1"\2"/'
}

flavor() {
  local name=$1 source=$work/src/templates/src
  shift
  (IFS=,; echo "{namespace: '\${NAMESPACE}', resources: [base], components: [version, $*]}") >"$source/kustomization.yaml"
  local file=cluster-template-$name.yaml
  kustomize build "$source" | quote_variables >"$work/out/templates/${file/-default/}"
}

while read -ra line; do
  flavor "${line[@]}"
done < <(grep -v '^#' templates/src/flavors)
kustomize build templates/src/class |
  sed -E '/NODE_CONFIG/d; s/\$\{CLUSTER_NAME\}/kubevirt-class/; s/\$\{NODE_VM_IMAGE_TEMPLATE\}/set-by-the-image-variable/; s/\$\{[A-Z_]+:=([^}]*)\}/\1/' \
    >"$work/out/templates/clusterclass-kubevirt.yaml"
cp templates/src/production/cluster.yaml "$work/out/templates/cluster-template-production.yaml"
kustomize build templates/src/production >"$work/out/templates/clusterclass-kubevirt-production.yaml"
cargo build --quiet --locked --workspace --all-targets
"${CARGO_TARGET_DIR:-target}/debug/examples/crdgen" >"$work/out/config/crd/crds.yaml"
"${CARGO_TARGET_DIR:-target}/debug/examples/apidoc" >"$work/out/docs/api.md"
{
  printf '# Flags\n\n%s\n' "Generated from the code by \`make generate\`. The controllers also accept the Go programs' other flags, each with a warning."
  for words in capkv-provider 'capkv-provider autoscaler' capkv-ccm capkv-csi capkv 'capkv status' 'capkv doctor' 'capkv version' 'capkv get kubeconfig'; do
    read -ra program <<<"${CARGO_TARGET_DIR:-target}/debug/$words"
    # The options that all of capkv's commands share are shown once.
    help=$("${program[@]}" -h | if [[ $words == 'capkv '* ]]; then sed '/^Connection:/,$d'; else cat; fi)
    printf '\n## %s\n\n%s\n%s\n%s\n' "$words" '```text' "$help" '```'
  done
} >"$work/out/docs/flags.md"

if [[ ${1:-} == --check ]]; then
  if ! diff -ru -x src templates "$work/out/templates" || ! diff -u {.,"$work/out"}/config/crd/crds.yaml ||
    ! diff -u {.,"$work/out"}/docs/api.md || ! diff -u {.,"$work/out"}/docs/flags.md; then
    echo "Generated files are stale; run make generate." >&2
    exit 1
  fi
else
  rm -f templates/*.yaml
  cp -r "$work/out/." .
fi
