#!/usr/bin/env bash
# Usage: build-static.sh CARGO-ARGUMENT... Builds programs as the image has them, and prints their folder.
set -euo pipefail
cd "$(dirname "$0")/.."

# Naming the target keeps these flags away from build scripts and macros.
# Packed relocations save each program most of a MiB of memory. They take glibc 2.36 or later.
target=$(rustc --print host-tuple)
RUSTFLAGS='-C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs' \
  cargo build --release --locked --target "$target" "$@"
echo "${CARGO_TARGET_DIR:-target}/$target/release"
