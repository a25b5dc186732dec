#!/usr/bin/env bash
# Builds IMAGE and CSI_IMAGE with ENGINE, or with the first of docker, podman and buildah that works.
# Arguments are passed to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

for engine in ${ENGINE:-docker podman buildah}; do
  if "$engine" info >/dev/null 2>&1; then
    "$engine" build --file Dockerfile --target csi --tag "$(csi_image)" "$@" .
    exec "$engine" build --file Dockerfile --tag "${IMAGE:-$DEV_IMAGE}" "$@" .
  fi
done
fail "None of these works here: ${ENGINE:-docker podman buildah}"
