#!/usr/bin/env bash
# Usage: e2e-tools.sh [ONLY]. Gets into .tools what only some of the end-to-end tests need, if ONLY may select those.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

only=${1:-}
# The commit of the last release, and the Kubernetes from which a cluster is upgraded.
released=d07d9ac older_kubernetes=1.33.4

# Whether a test of these modules may run. ONLY selects by any part of a name, so only another module's name rules it out.
is_needed_by() {
  local module=${only%%::*}
  [[ ! -f test/tests/e2e/$module.rs || " $* " == *" $module "* ]]
}

# kube-router enforces NetworkPolicies, with iptables and ipset. That version is old, and only for the lab.
build_kube_router() {
  local folder=$1 name
  echo "Building kube-router into .tools" >&2
  build_tool kube-router "$folder/kube-router" github.com/cloudnativelabs/kube-router/v2/cmd/kube-router
  debian_unpack "$folder/root" ipset iptables
  mkdir "$folder/bin"
  ln -s "$(find "$folder/root" -path '*bin/ipset')" "$folder/bin/ipset"
  for name in iptables iptables-restore iptables-save; do
    ln -s "$folder/root/usr/sbin/xtables-nft-multi" "$folder/bin/$name"
  done
  ln -s "$(dirname "$(find "$folder/root" -name 'libxt_standard.so')")" "$folder/xtables"
}

build_operator() {
  local folder=$1 module=sigs.k8s.io/cluster-api-operator
  echo "Building the Cluster API Operator into .tools" >&2
  build_tool operator "$folder/cluster-api-operator" "$module/cmd"
  kustomize build "$(go -C hack/operator list -m -f '{{.Dir}}' "$module")/config/default" >"$folder/operator-components.yaml"
}

# Its programs, and the clusterctl repository that its own script makes.
build_released() {
  local folder=$1 source=$1/source
  echo "Building the release $released into .tools; this takes some minutes" >&2
  mkdir -p "$source"
  git archive "$released" | tar -x -C "$source"
  (
    cd "$source"
    CARGO_TARGET_DIR=target cargo build --quiet --locked --config profile.dev.debug=false --bin=capkv-{provider,ccm}
    DIST=$folder IMAGE=localhost/capkv:released hack/release.sh >/dev/null
  )
  mv "$source"/target/debug/capkv-{provider,ccm} "$folder"
  rm -r "$source"
}

install_older_kubernetes() {
  CONDA_FOLDER=$1 conda_install kubernetes-{server,client}="$older_kubernetes"
}

if is_needed_by isolation production; then
  fill kube-router "$(cksum <hack/kube-router/go.mod)" build_kube_router
fi
if is_needed_by tasks; then
  fill older-kubernetes "$older_kubernetes" install_older_kubernetes
fi
if is_needed_by install; then
  hack/tools.sh helm syft
  fill operator "$(cksum <hack/operator/go.mod)" build_operator
  fill released "$released" build_released
fi
