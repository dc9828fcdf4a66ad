# Sourced by the other scripts. Makes virtual environments in the checkout, and installs again only after a change.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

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

# ensure_environment FOLDER EXTRAS PATTERN CANDIDATE...
ensure_environment() {
    local folder=$root/$1 extras=$2 python
    shift 2
    if [ ! -x "$folder/bin/python" ]; then
        python=$(find_python "$@") || return
        "$python" -m venv "$folder"
    fi
    local stamp=$folder/installed-$extras sum
    sum=$(cat "$root"/pyproject.toml "$root"/xentw_autoload.pth "$root"/constraints/*.txt | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$sum" ] && return

    echo "Installing xentw[$extras] into $folder. The first time takes minutes, since fairseq is compiled."
    "$folder/bin/python" -m pip --version >/dev/null 2>&1 || "$folder/bin/python" -m ensurepip >/dev/null
    if "$folder/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 11))'; then
        # Current pip refuses the metadata of official fairseq's dependencies.
        "$folder/bin/python" -m pip install --quiet uv
        (cd "$root" && "$folder/bin/uv" pip install --quiet -p "$folder" -c constraints/official.txt -e ".[$extras]")
    else
        (cd "$root" && "$folder/bin/python" -m pip install --quiet -c constraints/fork.txt -e ".[$extras]")
    fi
    echo "$sum" >"$stamp"
}

# ensure_default_environment EXTRAS
ensure_default_environment() {
    ensure_environment .venv "$1" '3.1[012]' ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python3.10
}
