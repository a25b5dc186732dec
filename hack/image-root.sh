#!/usr/bin/env bash
# Usage: image-root.sh FOLDER. Builds the controllers, and fills FOLDER with the files of capkv's image.
set -euo pipefail
out=$(realpath --canonicalize-missing "$1")
cd "$(dirname "$0")/.."

built=$(hack/build-static.sh --bin=capkv-{provider,ccm,csi})
install -D -t "$out/bin" "$built"/capkv-{provider,ccm,csi}
install -D -m 644 -t "$out/etc/ssl/certs" /etc/ssl/certs/ca-certificates.crt
install -m 644 LICENSE "$out"
# The links are the commands of the Go programs' images, so that their Deployments need only a new image.
ln -s bin/capkv-provider "$out/manager"
ln -s capkv-ccm "$out/bin/kubevirt-cloud-controller-manager"
