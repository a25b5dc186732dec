#!/usr/bin/env bash
# Runs each fuzz test under libFuzzer for this many seconds. Inputs that reach new code are kept under the target
# folder for the next run, and one that fails is written beside them.
# Usage: fuzz.sh SECONDS [PART OF A TEST'S NAME]
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-$PWD/target}/fuzz
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
export CAPKV_FUZZ_SECONDS=$1 CAPKV_FUZZ_FOLDER=$target/inputs
export RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}"
# With --target the flags stay away from build scripts and macros. Programs are not built, since they lack libFuzzer.
tests=(cargo test --locked --target-dir "$target" --target "$(rustc --print host-tuple)"
  -p capkv-api -p capkv-runtime -p capkv-ccm -p capkv-csi -p capkv-provider --lib --bin capkv-ccm --bin capkv-csi --bin capkv-provider)

names=$("${tests[@]}" -- --list ::fuzz_ | sed -n 's/: test$//p' | grep -F -- "${2:-}")
# libFuzzer ends the process when it is done, so each test needs one of its own.
for name in $names; do
  echo "$name" >&2
  "${tests[@]}" --quiet -- --exact --nocapture "$name"
done
