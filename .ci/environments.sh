# Sourced by the checks in this folder: sets up the places in which they build and run.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Toolchains and other torch releases are large, so all checkouts share them.
TOOLS=${TORCH_EXT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/torch_ext}
PYTHON=${PYTHON:-python3}
USUAL_TORCH=2.13.0
CUDA_TORCH=2.11.0
NEWEST_TORCH=2.16.0
# The last patch of each release that has everything.
SUPPORTED_TORCH=(2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0)
HIP_VERSION=5.7.1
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
  mkdir -p "$TOOLS"
  (
    flock 9 # Checks run side by side.
    [[ -e $folder/.ready ]] && exit
    rm -rf "$folder"
    mkdir -p "$folder"
    "$@" "$folder"
    touch "$folder/.ready"
  ) 9>"$folder.lock"
}

install_uv() {
  "$PYTHON" -m venv "$1"
  "$1/bin/python" -m pip install -q uv
}

# Environments that uv makes share their files, and torch's CUDA libraries take several GB.
uv() {
  once "$TOOLS/uv" install_uv
  "$TOOLS/uv/bin/uv" --quiet "$@"
}

make_environment() { uv venv --python "$(command -v "$PYTHON")" "$1"; }

# use_torch VERSION [REQUIREMENT...]: puts an environment with that torch first on the PATH.
use_torch() {
  local folder
  folder=$TOOLS/torch-$1-$("$PYTHON" -c "import sys; print(sys.implementation.cache_tag)")
  once "$folder" make_environment
  uv pip install --python "$folder" "torch==$1" ninja "${TEST_PACKAGES[@]}" "${@:2}"
  PATH=$folder/bin:$PATH
}

# Most compile time goes into kernels that include no torch header, and ccache shares those among
# all builds. It stands in for c++ on the PATH, since Inductor cannot take a CXX of two words.
use_compiler_cache() {
  command -v ccache >/dev/null || return 0
  mkdir -p "$TOOLS/cached"
  [[ -e $TOOLS/cached/c++ ]] || ln -sf "$(command -v ccache)" "$TOOLS/cached/c++"
  PATH=$TOOLS/cached:$PATH
  export CCACHE_DIR=${CCACHE_DIR:-$TOOLS/ccache} CCACHE_DEPEND=1
}

install_hip() {
  command -v micromamba >/dev/null ||
    { echo "this check needs micromamba, to install clang from conda-forge" >&2; return 1; }
  micromamba create -q -y -p "$1/clang" -c conda-forge \
    clangxx=19 lld=19 clang-tools=19 llvm-tools=19 rocm-device-libs=6.4.3
  unpack_debian trixie amd64 "$1" download libamdhip64-dev librocthrust-dev librocprim-dev
  mv "$1/usr/include" "$1/include"
  mkdir "$1/bin"
  cat >"$1/bin/hipcc" <<SCRIPT
#!/bin/sh
exec "$1/clang/bin/clang++" --rocm-path="$1" --hip-version=$HIP_VERSION \\
  --rocm-device-lib-path="$1/clang/lib/amdgcn/bitcode" "\$@"
SCRIPT
  chmod +x "$1/bin/hipcc"
}

# Sets ROCM_HOME. conda-forge's clang and device libraries, with Debian 13's HIP headers, stand in
# for ROCm.
use_hip() {
  export ROCM_HOME=$TOOLS/hip-$HIP_VERSION
  once "$ROCM_HOME" install_hip
}

# enter_copy NAME: changes to a copy of the sources, whose build leaves the checkout's alone.
# Files keep their dates and the copy keeps its objects, so a second run is incremental.
enter_copy() {
  local copy=$ROOT/build/checks/$1
  use_compiler_cache
  mkdir -p "$copy"
  find "$copy" -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
  git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
    tar -C "$ROOT" --null --ignore-failed-read -T - -c | tar -C "$copy" -x
  cd "$copy"
}

# egg_info declares the entry points, for as long as this folder is on Python's path.
build_in_place() {
  TORCH_EXT_GPU=none python setup.py -q egg_info build_ext --inplace
  export PYTHONPATH=$PWD
}

# Builds as the GPU check does on an H100, but with warnings and register spills as errors.
build_for_cuda() {
  if command -v ccache >/dev/null; then
    export PYTORCH_NVCC=${PYTORCH_NVCC:-ccache ${CUDA_HOME:+$CUDA_HOME/bin/}nvcc}
  fi
  TORCH_EXT_GPU=cuda TORCH_EXT_STRICT=1 TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0} \
    python tests/gpu/check.py build/gpu-check build --patience 10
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
