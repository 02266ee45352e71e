#!/usr/bin/env bash
# Install the dependencies and run a recipe: bash run_all.sh [DATA_DIR] [--recipe NAME_OR_FILE] [--out DIR]
# `bash run_all.sh --test` runs the tests instead. PYTHON names the interpreter.
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@" # started as `sh run_all.sh`
set -euo pipefail

exit_with_error() {
  echo "error: $*" >&2
  exit 2
}

# Prints the path of the first of the given interpreters that is Python 3.12 or later.
find_python() {
  local candidate script='import sys; print(sys.executable) if sys.version_info >= (3, 12) else sys.exit(1)'
  for candidate in "$@"; do
    # In the repository, pyenv's shims fail unless the version in .python-version is installed.
    { "$candidate" -c "$script" || (cd / && "$candidate" -c "$script"); } 2>/dev/null && return
  done
  return 1
}

get_python_version() {
  "$1" -c 'import sysconfig; print(sysconfig.get_python_version())'
}

if [[ -n ${PYTHON:-} ]]; then
  python=$(find_python "$PYTHON") || exit_with_error "PYTHON=$PYTHON is missing, or older than Python 3.12."
else
  python=$(find_python python3 python3.{14,15,13,12}) ||
    exit_with_error "fungiclef requires Python 3.12 or later, and none is on the PATH. Set PYTHON to its path."
fi
root=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).resolve().parent)' "${BASH_SOURCE[0]}")
if [[ ! -f $root/requirements.txt ]]; then # sbatch runs a copy of the script
  root=$PWD
fi
if [[ ! -d $root/src/fungiclef ]]; then
  exit_with_error "This copy of run_all.sh is not in the repository. Run it from the repository's root directory."
fi

extra=
if [[ ${1:-} == --test ]]; then
  extra=dev
fi
package=$root${extra:+[$extra]}

# Prints the requirements that an interpreter does not meet.
list_unmet_requirements() {
  "$1" - "$root" "$extra" 2>/dev/null <<'PYTHON' || echo "  the packages in requirements.txt"
import sys, tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from packaging.requirements import Requirement
from packaging.version import Version

root, extra = Path(sys.argv[1]), sys.argv[2]
lines = [line.partition("#")[0] for line in (root / "requirements.txt").read_text().splitlines()]
if extra:
    lines += tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
for requirement in map(Requirement, filter(str.strip, lines)):
    try:
        installed = Version(version(requirement.name)).base_version  # a vendor's build of torch is a pre-release
    except PackageNotFoundError:
        installed = None
    if installed is None or installed not in requirement.specifier:
        print(f"  {requirement} (installed: {installed or 'none'})")
PYTHON
}

# Installs with the interpreter $1. The other arguments go to pip.
install_package() {
  "$1" -m pip install --quiet "${@:2}" && return
  local version compiler
  version=$(get_python_version "$1")
  compiler=$("$1" -c 'import os, sysconfig; print(os.environ.get("CC") or sysconfig.get_config_var("CC"))')
  if [[ ${version#3.} -ge 15 ]] && ! command -v "${compiler%% *}" >/dev/null; then
    exit_with_error "pip failed. On Python $version it compiles simsimd and stringzilla, and the C compiler" \
      "${compiler%% *} is not installed. Install it (Debian: apt install build-essential), or set PYTHON=python3.14."
  fi
  exit_with_error "pip failed on Python $version. Its output above has the cause."
}

# Creates or completes $venv. An existing one is reused, unless its Python is broken, too old or not PYTHON.
prepare_venv() {
  local venv_python=$venv/bin/python base_python=$python
  if ! find_python "$venv_python" >/dev/null ||
    [[ -n ${PYTHON:-} && $(get_python_version "$venv_python") != "$(get_python_version "$python")" ]]; then
    if [[ -z ${PYTHON:-} ]]; then # every dependency has a wheel for this version
      base_python=$(find_python "python$(<"$root/.python-version")" "$python")
    fi
    echo "Creating $venv with Python $(get_python_version "$base_python")."
    "$base_python" -m venv --clear --without-pip "$venv"
  fi
  if [[ ! -e $venv/installed || -n $(list_unmet_requirements "$venv_python") ]]; then
    printf 'Installing into %s, since %s lacks:\n%s\n' "$venv" "$python" "$unmet_requirements"
    "$venv_python" -m ensurepip --default-pip >/dev/null ||
      exit_with_error "ensurepip failed in $venv. On Debian and Ubuntu, install the package python3-venv."
    install_package "$venv_python" --editable "$package"
    touch "$venv/installed"
  fi
}

venv=$root/.venv
unmet_requirements=$(list_unmet_requirements "$python")
if [[ -n $unmet_requirements && -n ${KAGGLE_KERNEL_RUN_TYPE:-} ]]; then
  # Kaggle's torch build matches its GPUs, and its Python cannot create a venv.
  printf 'Installing:\n%s\n' "$unmet_requirements"
  install_package "$python" "$package"
elif [[ -n $unmet_requirements ]]; then
  prepare_venv
  python=$venv/bin/python
fi

export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
if [[ ${1:-} == --test ]]; then
  cd "$root"
  export OMP_NUM_THREADS=1 # the tests' networks are tiny, so processes use the cores better than threads
  exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "${@:2}"
fi
exec "$python" -m fungiclef run "$@"
