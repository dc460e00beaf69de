# Sourced by the checks in this folder: sets up the places in which they build and run.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Toolchains and other torch releases are large, so all checkouts share them.
TOOLS=${TORCH_EXT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/torch_ext}
PYTHON=${PYTHON:-python3}
USUAL_TORCH=2.13.0
CUDA_TORCH=2.14.1
TEST_PACKAGES=(numpy scipy pytest pytest-timeout hypothesis expecttest "setuptools>=70.1")
# The tests of the ops, which need neither the backend nor the graph features.
OP_TESTS=(tests/ops)
QUICK_OP_TESTS=("${OP_TESTS[@]}" -m "not slow")
unset PYTHONPATH

# need_packages PACKAGE...: installs the Debian packages that are missing.
need_packages() {
  local missing=() package as_root=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  # One unreachable third-party source fails the update, but need not fail the install.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends "${missing[@]}"
}

# once FOLDER COMMAND...: fills FOLDER by running COMMAND FOLDER, unless that was done before.
once() {
  local folder=$1
  shift
  [[ -e $folder/.ready ]] && return
  rm -rf "$folder"
  mkdir -p "$folder"
  "$@" "$folder"
  touch "$folder/.ready"
}

install_torch() {
  "$PYTHON" -m venv "$2"
  "$2/bin/python" -m pip install -q --no-compile "torch==$1" ninja "${TEST_PACKAGES[@]}"
}

# use_torch VERSION: puts a virtual environment with that torch first on the PATH.
use_torch() {
  once "$TOOLS/torch-$1" install_torch "$1"
  PATH=$TOOLS/torch-$1/bin:$PATH
}

# enter_copy NAME: changes to a copy of the sources, whose build leaves the checkout's alone.
# Files keep their dates and the copy keeps its objects, so a second run is incremental.
enter_copy() {
  local copy=$ROOT/build/checks/$1
  mkdir -p "$copy"
  find "$copy" -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
  git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
    tar -C "$ROOT" --null --ignore-failed-read -T - -c | tar -C "$copy" -x
  cd "$copy"
}

# build_in_place [GPU_TOOLCHAIN]
# egg_info declares the entry points, for as long as this folder is on Python's path.
build_in_place() {
  TORCH_EXT_GPU=${1:-none} python setup.py -q egg_info build_ext --inplace
  export PYTHONPATH=$PWD
}

# unpack_debian SUITE ARCHITECTURE FOLDER APT_COMMAND...: unpacks what the command downloads from
# this machine's Debian mirror. The package lists are private, so the system is left as it was.
unpack_debian() {
  local suite=$1 architecture=$2 folder=$3 mirror state
  shift 3
  mirror=$(debian_mirror)
  [[ $mirror ]] || { apt-get update -qq || true; mirror=$(debian_mirror); }
  [[ $mirror ]] || { echo "apt has no Debian source to take $suite from" >&2; return 1; }
  state=$(mktemp -d)
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$state/sources.list"
  local apt=(
    apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
    -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$state/lists" -o "Dir::State::Status=$state/status"
    -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1
  )
  "${apt[@]}" update
  (cd "$state/archives" && "${apt[@]}" "$@")
  for package in "$state"/archives/*.deb; do dpkg -x "$package" "$folder"; done
  rm -rf "$state"
}

debian_mirror() {
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p
}
