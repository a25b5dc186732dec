# shellcheck shell=bash
# Shared by the scripts here. Source it from the repository's root.

TOOLS=$PWD/.tools
# shellcheck disable=SC2034 # used by the scripts that source this one
KUBERNETES_RELEASE=1.34.3 DEV_IMAGE=localhost/capkv:dev

capkv_version() {
  sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml
}

release_folder() {
  realpath --canonicalize-missing "${DIST:-dist}/infrastructure-kubevirt/v$(capkv_version)"
}

# The image of the CSI driver's node part: CSI_IMAGE, or else IMAGE with -csi after its tag.
csi_image() {
  local image=${IMAGE:-$DEV_IMAGE}
  echo "${CSI_IMAGE:-${image%@*}-csi}"
}

fail() {
  echo "$*" >&2
  exit 1
}

# Installs into CONDA_FOLDER, by default .tools/conda.
conda_install() {
  local installer packages action=create folder=${CONDA_FOLDER:-$TOOLS/conda}
  mapfile -t packages < <(printf '%s\n' "$@" | sort -u)
  installer=$(type -P micromamba || type -P mamba || type -P conda) ||
    fail "Install micromamba, mamba or conda, or put the programs of these conda-forge packages on PATH: ${packages[*]}"
  [[ ! -d $folder/conda-meta ]] || action=install
  echo "Installing ${packages[*]} into .tools" >&2
  "$installer" "$action" --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "${packages[@]}" >&2
}

# Unpacks packages, and whatever they need that this machine lacks, into a folder. Nothing is installed.
debian_unpack() {
  local folder=$1 apt=$TOOLS/apt archive
  shift
  type -P apt-get >/dev/null || fail "Install these packages with your system's package manager: $*"
  echo "Unpacking $* into .tools" >&2
  rm -rf "$apt"
  mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$folder"
  local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o "Dir::Cache::Archives=$apt/archives"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  # One unreachable third-party source must not hide packages that the others have.
  apt-get "${options[@]}" update || true
  apt-get "${options[@]}" install --yes --download-only --reinstall --no-install-recommends "$@" >/dev/null ||
    fail "Install these packages: $*"
  for archive in "$apt"/archives/*.deb; do
    dpkg-deb --extract "$archive" "$folder"
  done
  rm -rf "$apt"
}

# Usage: fill NAME INPUTS COMMAND...
# Runs a command with the folder .tools/NAME as its last argument, unless that was completed from the same inputs.
fill() {
  local folder=$TOOLS/$1 inputs=$2
  shift 2
  if [[ ! -f $folder/inputs || $(<"$folder/inputs") != "$inputs" ]]; then
    rm -rf "$folder"
    "$@" "$folder"
    echo "$inputs" >"$folder/inputs"
  fi
}

# Usage: build_tool PINS PROGRAM PACKAGE, where hack/PINS is a Go module.
# The compiler collects its garbage less often than by default, which shortens the build.
build_tool() {
  CGO_ENABLED=0 GOGC=400 GOMEMLIMIT=2GiB go -C "hack/$1" build -gcflags=all=-dwarf=false -ldflags='-s -w' -o "$2" "$3"
}
