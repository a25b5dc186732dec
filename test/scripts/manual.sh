# shellcheck shell=bash
# Stands before a block of commands from the manual, so that running it checks them and changes nothing.
# Any program that is not defined here is not found.
set -euo pipefail
programs=$PATH
# shellcheck disable=SC2123 # that is the point
PATH=/nonexistent

real() {
  PATH=$programs command "$@" </dev/null >/dev/null
}

must_exist() {
  [[ -e $1 ]] || { echo "$1 does not exist" >&2; return 1; }
}

# These programs read their subcommands and flags before they print their help.
asking_for_help() {
  local word previous=
  for word; do
    case $previous:$word in
      -f:release/*) ;; # The end-to-end tests make a release, and run these commands.
      kustomize:* | -k:* | -f:[!-]* | --path:*) must_exist "$word" || return ;;
    esac
    previous=$word
  done
  real "$@" --help
}

kubectl() { if [[ $1 == capkv ]]; then "$@"; else asking_for_help kubectl "$@"; fi; }
capkv() { asking_for_help capkv "$@"; }
cargo() { asking_for_help cargo "$@"; }
make() { real make --dry-run "$@"; }
cd() { [[ $1 == release ]] || must_exist "$1"; }
# The light lab has no clusterctl. The full lab's test runs the same blocks with it.
clusterctl() { [[ -z $CLUSTERCTL ]] || asking_for_help "$CLUSTERCTL" "$@"; }

# The lab has none of these, or they would change the machine, so only their syntax is checked.
base64() { :; }
curl() { :; }
docker() { :; }
helm() { :; }
kluctl() { :; }
ln() { :; }
mkdir() { :; }
sha256sum() { :; }
tar() { :; }
