#!/bin/sh
# Makes or updates a virtual environment, and installs into it. Run it from the repository's root:
#
#     sh scripts/make_venv.sh DIRECTORY PIP_INSTALL_ARGUMENT...
#
# PYTHON       The interpreter. By default, the environment's own or the first on PATH that will do.
# VERSIONS     The versions that will do. By default, those that constraints.txt has wheels for.
# TORCH_INDEX  The package index to take torch from, or empty for pip's usual one. By default,
#              PyTorch's CPU index on Linux without an NVIDIA GPU, since PyPI's brings 3 GB of CUDA.
set -eu

CPU_INDEX=https://download.pytorch.org/whl/cpu
VERSIONS=${VERSIONS:-3.11 3.12 3.13 3.14}
venv=$1
shift

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

is_supported() {
    for version in $VERSIONS; do
        case $("$1" -VV 2>/dev/null) in
        # Ray has no free-threaded wheels, and networkx, which torch needs, refuses 3.14.1.
        *free-threading* | "Python 3.14.1 "*) return 1 ;;
        "Python $version."*) return 0 ;;
        esac
    done
    return 1
}

installation_of() {
    "$1" -c 'import sys; print(sys.base_prefix, sys.version)' 2>/dev/null
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

can_keep_venv() {
    [ ! -e "$venv/.unfinished" ] && is_supported "$venv/bin/python" &&
        "$venv/bin/python" -m pip --version >/dev/null 2>&1 &&
        [ "$(installation_of "${PYTHON:-$venv/bin/python}")" = "$(installation_of "$venv/bin/python")" ]
}

# Prints the first of its arguments that is supported and can make an environment.
choose_python() {
    needed="one of Python $(echo "$VERSIONS" | sed 's/ /, /g') (not 3.14.1 or a free-threaded build)"
    problem="Paceline needs $needed. Install one, or give its path as PYTHON=."
    if [ -n "${PYTHON-}" ]; then
        found=$("$PYTHON" -VV 2>&1) || found="not a Python that runs"
        problem="Paceline needs $needed. PYTHON=$PYTHON is $found."
    fi
    for python in "$@"; do
        is_supported "$python" || continue
        if "$python" -c 'import ensurepip, venv' 2>/dev/null; then
            echo "$python"
            return
        fi
        problem="$python cannot make a virtual environment, since it lacks venv or ensurepip."
        problem="$problem On Debian or Ubuntu, run: sudo apt install python$version-venv"
    done
    fail "$problem"
}

install_torch_from() {
    pip_install --no-deps --index-url "$1" "$2" || fail "" \
        "Could not install $2 from $1." \
        "Run make again with TORCH_INDEX=<the URL of a mirror of that index>, or with an empty" \
        "TORCH_INDEX= to use pip's usual index. On Linux, PyPI's torch brings 3 GB of CUDA."
}

if ! can_keep_venv; then
    if [ -n "${PYTHON-}" ]; then
        python=$(choose_python "$PYTHON")
    else
        # shellcheck disable=SC2046,SC2086  # one word for each version
        python=$(choose_python python3 $(printf 'python%s ' $VERSIONS))
    fi
    echo "Making a new $venv with $("$python" -V). This can take a few minutes."
    "$python" -m venv --clear "$venv"
    touch "$venv/.unfinished" # pip takes a package that it has half written for a whole one
fi

torch=$(grep '^torch==' constraints.txt)
if [ -n "${TORCH_INDEX-}" ]; then
    install_torch_from "$TORCH_INDEX" "$torch"
elif [ -z "${TORCH_INDEX+set}" ] && [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    # A torch that is already installed, or that pip finds on disk, needs no index.
    pip_install --no-deps --no-index "$torch" 2>/dev/null ||
        install_torch_from "$CPU_INDEX" "$torch+cpu"
fi
pip_install "$@"
rm -f "$venv/.unfinished"
