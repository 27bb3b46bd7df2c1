#!/bin/sh
# Usage: find-python.sh VERSION|newest FOLDER
# Prints the path of such a Python. One that has to be fetched goes into FOLDER.
# shellcheck disable=SC2329 # the loop at the end calls the functions by name
set -eu

wanted=$1 folder=$2

has() { command -v "$1" >/dev/null 2>&1; }

# Prints "minor path" for each CPython 3 that runs and can make an environment. A pyenv shim may do neither.
installed() {
    for bin in $(echo "$PATH" | tr : ' ') "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin; do
        case $bin in */shims) continue ;; esac
        for python in "$bin"/python3 "$bin"/python3.[1-9][0-9]; do
            [ -x "$python" ] || continue
            "$python" -c 'import ensurepip, sys; print(sys.version_info[1], sys.executable)' 2>/dev/null || true
        done
    done
}

use_installed() {
    [ "$wanted" = newest ] && minor='[1-9][0-9]' || minor=${wanted#3.}
    found=$(installed | sort -rns | sed -n "s/^$minor //p" | head -n 1)
    [ -n "$found" ] && echo "$found"
}

use_micromamba() {
    [ "$wanted" = newest ] && version="" || version="=$wanted"
    has micromamba &&
        micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "python$version" >&2 &&
        echo "$folder/bin/python"
}

use_uv() {
    [ "$wanted" = newest ] && version=3 || version=$wanted
    export UV_PYTHON_INSTALL_DIR="$folder"
    has uv && uv python install --quiet --no-bin "$version" >&2 &&
        uv python find --managed-python --system --no-project "$version"
}

# What is installed is seldom the newest that there is.
[ "$wanted" = newest ] && order="micromamba uv installed" || order="installed micromamba uv"
for way in $order; do
    "use_$way" && exit 0
done
echo "Found no Python ($wanted) with the venv module. Put one on PATH, or install uv or micromamba to fetch it." >&2
exit 1
