# Sourced by the other scripts. Makes virtual environments in the checkout, and installs again only after a change.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
uv_version=0.13.17

# uv compiles no bytecode, so Python must keep what it compiles, or every process would compile torch again.
unset PYTHONDONTWRITEBYTECODE
# uv does not read pip's settings, which may name a mirror or a folder with a smaller build of torch.
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}
[ -z "${PIP_FIND_LINKS:-}" ] || export UV_FIND_LINKS=${UV_FIND_LINKS:-${PIP_FIND_LINKS// /,}}

# find_python PATTERN CANDIDATE...: print the first interpreter whose version, such as 3.11, matches the pattern.
find_python() {
    local pattern=$1 candidate
    shift
    local script="import fnmatch, sys; assert fnmatch.fnmatch('%d.%d' % sys.version_info[:2], '$pattern'); print(sys.executable)"
    for candidate in "$@"; do
        "$candidate" -c "$script" 2>/dev/null && return
        # pyenv runs a version that is not the selected one only when it is named.
        PYENV_VERSION=${candidate#python} "$candidate" -c "$script" 2>/dev/null && return
    done
    echo "Found no Python $pattern among: $*" >&2
    return 1
}

# make_environment FOLDER PATTERN CANDIDATE...: a virtual environment with uv in it. Current pip and later
# versions of uv refuse the metadata of official fairseq's dependencies. The environments share one copy of each package.
make_environment() {
    local folder=$1 python
    shift
    if [ ! -x "$folder/bin/python" ]; then
        python=$(find_python "$@")
        "$python" -m venv "$folder"
    fi
    [[ $("$folder/bin/uv" --version 2>/dev/null) != "uv $uv_version"* ]] || return 0
    "$folder/bin/python" -m pip --version >/dev/null 2>&1 || "$folder/bin/python" -m ensurepip >/dev/null
    "$folder/bin/python" -m pip install --quiet --quiet "uv==$uv_version"
}

# pins_for PYTHON: print the file of the versions that are tested with that Python.
pins_for() {
    "$1" -c 'import sys; print("official.txt" if sys.version_info < (3, 11) else "fork.txt")'
}

# ensure_environment FOLDER EXTRAS PATTERN CANDIDATE...
ensure_environment() {
    local folder=$root/$1 extras=$2 sum pins
    local stamp=$folder/installed-$extras
    sum=$(cat "$root"/pyproject.toml "$root"/xentw_autoload.pth "$root"/constraints/*.txt | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" != "$sum" ] || return 0

    echo "Installing xentw[$extras] into $folder. The first time takes minutes, since fairseq is compiled."
    make_environment "$folder" "${@:3}"
    pins=constraints/$(pins_for "$folder/bin/python")
    # Without build constraints, the fork would fetch a second torch, and be compiled against that.
    (cd "$root" && "$folder/bin/uv" pip install --quiet -p "$folder" -c "$pins" --build-constraints "$pins" -e ".[$extras]")
    # This shows a broken install, and leaves bytecode.
    "$folder/bin/python" -c 'import fairseq_cli.train, numba, torch._dynamo' >/dev/null
    echo "$sum" >"$stamp"
}

python310=(3.10 ${PYTHON310:+"$PYTHON310"} python3.10 python3)

# ensure_default_environment EXTRAS
ensure_default_environment() {
    ensure_environment .venv "$1" '3.1[012]' ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python3.10
}

# Add xentw to an environment of the lowest versions, as a user would, and fail if that changes any other package.
ensure_lowest_environment() (
    cd "$root"
    make_environment .venv-lowest "${python310[@]}"
    uv_pip() { .venv-lowest/bin/uv pip "$@" --quiet -p .venv-lowest; }
    uv_pip install -r constraints/lowest.txt
    others() { .venv-lowest/bin/uv pip freeze -p .venv-lowest --exclude-editable 2>/dev/null; }
    before=$(others)
    uv_pip install --reinstall-package xentw -e .
    diff <(echo "$before") <(others)
    echo "Installing xentw kept" $(grep -E '^(torch|numpy|numba)==' <<<"$before")
)

# A folder for PYTHONPATH, which puts the lowest transformers and accelerate before those of the default environment.
lowest_transformers=$root/.venv/lowest-transformers
ensure_lowest_transformers() {
    "$root/.venv/bin/uv" pip install --quiet -p "$root/.venv" --no-deps --target "$lowest_transformers" \
        -r "$root/constraints/lowest-transformers.txt"
}
