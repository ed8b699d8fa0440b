# shellcheck shell=bash disable=SC2154  # env.sh sets root and envs.
# Sourced after env.sh by launch/setup and launch/kit: builds and installs the wheel.

# build_wheel PYTHON: leaves the wheel in dist/. Sets `python` to the interpreter's full path,
# `wheel` to the file, and `wheel_build` to the folder in which it was compiled.
build_wheel() {
  local pytorch staging
  python=$(type -P -- "$1") || die "cannot run '$1'; --python needs the path of an interpreter"
  python=$(realpath -s -- "$python") # A virtual environment's is a link, which must stay one.
  "$python" -c 'import sys; print(sys.version_info >= (3, 11))' 2>/dev/null | grep -qx True ||
    die "'$1' is not Python 3.11 or later"
  pytorch=$("$python" -P "$root/python/lockstep/pytorch.py" | tail -n 1)
  [[ $pytorch == '{'* ]] || die "$python has no PyTorch to build for; install one there first"
  [[ ! $pytorch =~ \"build\":\ \"([01]\.|2\.[0-9]\.)([^\"]*) ]] ||
    die "lockstep needs PyTorch 2.10 or later, but $python has ${BASH_REMATCH[1]}${BASH_REMATCH[2]}"

  ensure_wheel_environment
  mkdir -p "$root/dist" "$root/build-wheel"
  staging=$(mktemp -d "$root/build-wheel/staging-XXXXXX")
  LOCKSTEP_PYTHON=$python LOCKSTEP_ENVS=$envs "$envs/wheel/bin/python" -P -m build \
    --wheel --no-isolation --skip-dependency-check --outdir "$staging" "$root" >&2 || {
    rm -r "$staging"
    say "error: the wheel was not built; the cause is above"
    exit 1
  }
  wheel=$root/dist/$(basename "$staging"/*.whl)
  mv "$staging"/*.whl "$wheel"
  rmdir "$staging"
  wheel_build=${wheel##*+}
  wheel_build=$root/build-wheel/${wheel_build%%-*}
}

# Installs that wheel for that interpreter, which needs no pip of its own.
install_wheel() {
  local pip=("$envs/wheel/bin/python" -P -m pip --python "$python" install --quiet
    --root-user-action ignore --no-warn-script-location)
  # The first replaces an earlier build of the same version. The second adds what the Python
  # package needs and the interpreter lacks, and leaves its PyTorch alone.
  "${pip[@]}" --force-reinstall --no-deps "$wheel" >&2 ||
    die "cannot install $wheel for $python; use a virtual or conda environment that you may change"
  "${pip[@]}" "$wheel" >&2 ||
    die "lockstep is installed and trains, but pip could not add what its Python package needs"
  say "Built $wheel"
  say "Installed lockstep, lockstep-run and lockstep-py for $python"
}
