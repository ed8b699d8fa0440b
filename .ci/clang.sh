# shellcheck shell=bash
# Sourced by .ci/fuzz and .ci/sanitize: builds with the tools environment's Clang, against the cpu
# environment's libraries.
# shellcheck source=launch/env.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/env.sh"

# build_with_clang PRESET TARGET...: builds in build-PRESET.
build_with_clang() {
  local folder=$root/build-$1 triple=x86_64-conda-linux-gnu flags memory jobs
  ensure_environment cpu "$root/environment.yml"
  ensure_environment tools "$root/environment-tools.yml"
  enter_environment cpu
  # LibTorch was built by GCC, which mangles the names of constrained templates as Clang 17 did.
  flags="--no-default-config --target=$triple --gcc-toolchain=$envs/cpu"
  flags+=" --sysroot=$envs/cpu/$triple/sysroot -fclang-abi-compat=17"
  flags+=" -Wno-unknown-warning-option -Wno-unused-command-line-argument"
  export CC="$envs/tools/bin/clang-22 $flags" CXX="$envs/tools/bin/clang++-22 $flags"
  export ASAN_SYMBOLIZER_PATH=$envs/tools/bin/llvm-symbolizer-22
  export TSAN_SYMBOLIZER_PATH=$ASAN_SYMBOLIZER_PATH
  if [[ ! -f $folder/build.ninja ]]; then
    mkdir -p "$folder"
    cmake -S "$root" --preset "$1" --fresh >"$folder/configure.log" 2>&1 || {
      cat "$folder/configure.log" >&2
      die "CMake could not configure the $1 preset"
    }
  fi
  memory=$(awk '/^MemAvailable/ { print int($2 / 2000000) }' /proc/meminfo)
  jobs=$(env -u OMP_NUM_THREADS nproc)
  ninja -C "$folder" -j "${LOCKSTEP_JOBS:-$((memory < 1 ? 1 : memory < jobs ? memory : jobs))}" "${@:2}" >&2
}
