# shellcheck shell=bash
# Shared by the scripts that make images from Debian 13, whose libvirt and QEMU are near to KubeVirt's own.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tools=$(realpath "$here/../../.tools")

# Runs a program that hack/kubevirt-lab.sh has unpacked, with its libraries.
image_tool() {
  local folder=$tools/image-tools
  PATH=$folder/usr/bin:$folder/usr/sbin:$folder/sbin:$PATH \
    LD_LIBRARY_PATH=$folder/usr/lib/x86_64-linux-gnu:$folder/lib/x86_64-linux-gnu "$@"
}

# Usage: bootstrap VARIANT FOLDER PACKAGE... Its mounts end with its own mount namespace.
bootstrap() {
  local variant=$1 folder=$2
  shift 2
  PATH=$tools/image-tools/usr/bin:$PATH unshare --mount mmdebstrap --quiet --mode=root --variant="$variant" --include="$*" \
    --keyring="$tools/image-tools/usr/share/keyrings/debian-archive-keyring.gpg" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,locale,man}'/*' trixie "$folder" </dev/null
}
