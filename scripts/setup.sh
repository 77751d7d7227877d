# shellcheck shell=bash
# Sourced by the other scripts. Everything is installed inside the checkout, in .venv/ and .tools/.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
tools=$root/.tools
venv=$root/.venv

die() {
  echo "$*" >&2
  exit 1
}

find_python() {
  local name
  for name in python3 python3.14 python3.13 python3.12 python3.11 python; do
    if "$name" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' \
      2>/dev/null; then
      return
    fi
  done
  die "callboard needs Python 3.11 or newer, and PATH has none. See https://www.python.org/downloads/"
}

# Debian's python3 comes without pip. pip runs from its own wheel, which apt fetches without root.
uv_without_pip() (
  rm -rf "$tools/uv" "$tools/pip" && mkdir -p "$tools/pip" && cd "$tools/pip" &&
    apt-get -qq download python3-pip-whl && dpkg-deb -x python3-pip-whl_*.deb . &&
    "$1" "$(echo usr/share/python-wheels/pip-*.whl)/pip" install --quiet \
      --disable-pip-version-check --target "$tools/uv" uv
)

find_uv() {
  local python uv=$tools/uv/bin/uv
  if uv --version >/dev/null 2>&1; then
    command -v uv
    return
  fi
  if [ ! -x "$uv" ]; then
    python=$(find_python) || exit 1
    echo "Installing uv into .tools/" >&2
    if "$python" -m venv --clear "$tools/uv" >/dev/null 2>&1; then
      "$tools/uv/bin/python" -m pip install --quiet --disable-pip-version-check uv >&2
    else
      uv_without_pip "$python" >&2
    fi || die "Could not install uv. Check the network; install Python's venv module" \
      "(python3-venv); or install uv itself: https://docs.astral.sh/uv/"
  fi
  echo "$uv"
}

# install_python LABEL ARGUMENT...: adds packages to .venv, pinned, unless nothing has changed since
# the last install under that label. It never removes one.
install_python() {
  local stamp=$venv/.installed-$1 wanted uv python
  shift
  wanted=$({ echo "$root $*"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum)
  if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
    return
  fi
  uv=$(find_uv) || exit 1
  if [ ! -x "$venv/bin/python" ]; then
    python=$(find_python) || exit 1
    "$uv" venv --quiet --allow-existing --python "$python" "$venv"
  fi
  echo "Installing Python packages into .venv/" >&2
  (cd "$root" && "$uv" pip install --python "$venv" --constraint constraints.txt "$@") ||
    die "Could not install the Python packages. The cause is above."
  echo "$wanted" >"$stamp"
}

install_for_tests() {
  # Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile its imports.
  install_python test --compile-bytecode --editable . --requirement pyproject.toml --all-extras \
    --group dev
  (cd "$root" && "$venv/bin/python" -m compileall -qq app actors bus contracts observability) || true
}

# conda_program NAME VERSION PROGRAM: prints the path of a program from conda-forge.
conda_program() {
  local prefix=$tools/$1-$2
  if [ ! -x "$prefix/bin/$3" ]; then
    command -v micromamba >/dev/null || die "$1 comes from conda-forge, through micromamba, which" \
      "is not on PATH. Get it with 'brew install micromamba', or see" \
      "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    echo "Installing $1 $2 into .tools/" >&2
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      "$1=$2" >&2 || die "Could not install $1 $2 from conda-forge. The cause is above."
  fi
  [ -x "$prefix/bin/$3" ] || die "conda-forge's $1 $2 has no program $3."
  echo "$prefix/bin/$3"
}

# MCP's conformance suite needs Node 22, which brought `fs.globSync`.
find_node() {
  if command -v npm >/dev/null && node --eval 'fs.globSync.name' 2>/dev/null; then
    command -v node
  else
    conda_program nodejs 22 node
  fi
}

# npm_install NODE PACKAGE_JSON FOLDER: installs into FOLDER, unless nothing has changed since.
npm_install() {
  mkdir -p "$3"
  cmp -s "$2" "$3/installed" && return
  rm -f "$3/package.json" "$3/installed" && cp "$2" "$3/package.json"
  (cd "$3" && PATH=$(dirname "$1"):$PATH &&
    npm install --no-package-lock --no-audit --no-fund --ignore-scripts >&2) ||
    die "Could not install the packages of $2. The cause is above."
  cp "$2" "$3/installed"
}
