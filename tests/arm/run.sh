#!/bin/bash
# Runs pytest, with the arguments given, in Debian's Python for aarch64 under QEMU.
# That Python and its wheels are unpacked into the virtual environment's folder, not installed.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-$repository/.venv/bin/python}
root=$repository/.venv/arm
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install_qemu() {
    $(((EUID)) && echo sudo) apt-get update -qq
    $(((EUID)) && echo sudo) env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends qemu-user >/dev/null
}

# With lists and a status file of its own, apt acts as on an empty Arm machine.
fetch_python() {
    mkdir -p "$scratch"/{lists,archives}/partial
    touch "$scratch/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::Lists="$scratch/lists" -o Dir::State::status="$scratch/status"
        -o Dir::Cache="$scratch" -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 >/dev/null
    for package in "$scratch"/archives/*.deb; do
        dpkg-deb --extract "$package" "$scratch/root"
    done
    [[ -d $scratch/root/lib ]] || ln -s usr/lib "$scratch/root/lib"
    # Where the two Pythons have one version, this saves doing it under emulation.
    "$python" -m compileall -q "$scratch"/root/usr/lib/python3.*
    mkdir -p "$(dirname "$root")"
    mv "$scratch/root" "$root"
}

# The package's dependencies but for pyopencl, which the pool must do without, and the tests'.
fetch_wheels() {
    "$python" - "$repository/pyproject.toml" >"$scratch/requirements" <<'PYTHON'
import pathlib, sys, tomllib
needed = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]["dependencies"]
print(*[each for each in needed if not each.startswith("pyopencl")], sep="\n")
PYTHON
    rm -rf "$root/wheels"
    "$python" -m pip install --quiet --target "$scratch/wheels" --only-binary=:all: \
        --python-version "$(readlink "$root/usr/bin/python3" | sed s/python//)" \
        --platform=manylinux{2014,_2_27,_2_28}_aarch64 \
        --requirement "$scratch/requirements" hypothesis pytest pytest-timeout pytest-trio
    mv "$scratch/wheels" "$root/wheels"
    touch "$root/wheels"
}

command -v qemu-aarch64 >/dev/null || install_qemu
[[ -d $root ]] || fetch_python
[[ $root/wheels -nt $repository/pyproject.toml ]] || fetch_wheels

ln -s "$repository" "$scratch/treadle"
cd "$repository"
# A Raspberry Pi 5's core, which has NEON and no SVE.
export PYTHONPATH=$scratch:$root/wheels TREADLE_TEST_POOL_ONLY=1
qemu-aarch64 -cpu cortex-a76 -L "$root" "$root/usr/bin/python3" \
    -m pytest -q -p no:cacheprovider "$@"
