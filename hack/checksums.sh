#!/usr/bin/env bash
# Adds a bill of materials to the release, and then the checksums of all its files.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

folder=$(release_folder)
[[ -f $folder/capkv.yaml ]] || fail "Run make release first."
SYFT_CHECK_FOR_APP_UPDATE=false syft scan --quiet file:Cargo.lock --source-name=capkv --source-version="$(capkv_version)" \
  --output "spdx-json=$folder/capkv.spdx.json"
cd "$folder"
rm -f SHA256SUMS*
sums=$(sha256sum -- *)
echo "$sums" >SHA256SUMS
