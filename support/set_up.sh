#!/usr/bin/env bash
# Make .venv in the checkout, unless it is whole, up to date, and has a torch that fits the GPU.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
on_pypi=cu132 # the build that a plain `pip install torch` gives

require_python() {
    python3 -c 'import sys; sys.version_info < (3, 14) and sys.exit(
        "error: python3 is older than 3.14: put a newer one first on the PATH")'
}

python=$venv/bin/python
if [[ ! -x $python ]]; then
    require_python
    python=python3
fi

installed=$(cat "$venv/build" 2>/dev/null || echo $on_pypi)
build=$("$python" -I "$root/support/nvidia.py" "$installed")
if [[ $python != python3 && $build == "$installed" ]] && cmp -s {"$root","$venv"}/requirements.txt; then
    exit
fi

require_python # before the old .venv is lost

# Always from nothing: two builds of torch would overwrite each other's cuDNN.
echo "Setting up $venv: a few minutes, once"
python3 -m venv --clear "$venv"
install=("$venv/bin/python" -m pip install --quiet)
if [[ $build != "$on_pypi" ]]; then
    echo "This GPU and its driver need the $build build of torch"
    index=https://download.pytorch.org/whl/$build
    "${install[@]}" --constraint "$root/requirements.txt" --index-url "$index" torch torchvision
fi
"${install[@]}" --requirement "$root/requirements.txt" pytest
echo "$build" >"$venv/build"
cp "$root/requirements.txt" "$venv" # last, so that a set-up that broke off starts again
