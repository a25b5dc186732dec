#!/usr/bin/env bash
# Usage: download.sh [PROGRAM]. Adds an archive of the capkv command, for this machine's architecture, to the release.
# Without PROGRAM it builds the command.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

program=${1:-$(hack/build-static.sh --bin=capkv)/capkv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$program" LICENSE "$work"
# kubectl runs a program of this name for `kubectl capkv`.
ln -s capkv "$work/kubectl-capkv"
architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
mkdir -p "$(release_folder)"
tar -C "$work" --owner=0 --group=0 -czf "$(release_folder)/capkv-linux-$architecture.tar.gz" capkv kubectl-capkv LICENSE
