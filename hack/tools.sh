#!/usr/bin/env bash
# Makes the named programs available in .tools/bin. One that is in KUBEBUILDER_ASSETS or on PATH is
# used as it is; any other is installed under .tools, without root.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/lib.sh
source hack/lib.sh

kubernetes="kubernetes-server=$KUBERNETES_RELEASE kubernetes-client=$KUBERNETES_RELEASE"
declare -A from_conda=(
  [actionlint]=actionlint=1.7.12
  [cargo-deny]=cargo-deny=0.19.0
  [coredns]=coredns=1.8.4
  [cosign]=cosign=3.0.4
  [etcd]=etcd=3.4.16
  [helm]=kubernetes-helm=4.2.0
  [kube-apiserver]=$kubernetes [kube-controller-manager]=$kubernetes [kube-proxy]=$kubernetes [kubectl]=$kubernetes
  [kube-scheduler]=$kubernetes [kubeadm]=$kubernetes [kubelet]=$kubernetes
  [kustomize]=kustomize=5.8.1
  [prometheus]=prometheus=2.34.0
  [ssh-keygen]=openssh=10.5p1 [sshd]=openssh=10.5p1
  [shellcheck]=shellcheck=0.11.0
  [syft]=syft=1.44.0
)
declare -A from_debian=([ip]=iproute2 [nft]=nftables [nsenter]=util-linux [prlimit]=util-linux [unshare]=util-linux
  [blkid]=util-linux [losetup]=mount [mkfs.ext4]=e2fsprogs [resize2fs]=e2fsprogs [mkfs.xfs]=xfsprogs [xfs_growfs]=xfsprogs
  [promtool]=prometheus)

# Our own installs come before PATH, so that kubectl matches an API server that we had to install.
locate() {
  PATH="${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$TOOLS/conda/bin:${PATH//$TOOLS\/bin:/}:/usr/sbin:/sbin:$TOOLS/wrappers" \
    type -P "$1"
}

# Unpacked programs need their unpacked libraries.
wrap() {
  local program libraries
  program=$(PATH="$TOOLS/debian/usr/sbin:$TOOLS/debian/usr/bin:$TOOLS/debian/sbin:$TOOLS/debian/bin" type -P "$1")
  libraries=$(find "$TOOLS/debian" -name 'lib*.so.*' -printf '%h\n' | sort -u | paste -sd:)
  mkdir -p "$TOOLS/wrappers"
  printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$program" >"$TOOLS/wrappers/$1"
  chmod +x "$TOOLS/wrappers/$1"
}

conda_packages=() debian_programs=() debian_packages=()
for program; do
  if locate "$program" >/dev/null; then
    continue
  elif [[ -v from_conda[$program] ]]; then
    read -ra packages <<<"${from_conda[$program]}"
    conda_packages+=("${packages[@]}")
  else
    debian_programs+=("$program")
    debian_packages+=("${from_debian[$program]}")
  fi
done

((${#conda_packages[@]} == 0)) || conda_install "${conda_packages[@]}"
((${#debian_packages[@]} == 0)) || debian_unpack "$TOOLS/debian" "${debian_packages[@]}"
for program in "${debian_programs[@]}"; do
  wrap "$program"
done

mkdir -p "$TOOLS/bin"
for program; do
  ln -sfn "$(realpath --no-symlinks "$(locate "$program")")" "$TOOLS/bin/$program"
done
