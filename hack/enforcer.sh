#!/usr/bin/env bash
# Gets a program that enforces NetworkPolicies into .tools: kube-router, as hack/kube-router pins it, with the
# iptables and ipset that it calls. That version is old, and only for the lab.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

build() {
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

type -P go >/dev/null || fail "Install Go, to build kube-router."
fill kube-router "$(cksum <hack/kube-router/go.mod)" build
