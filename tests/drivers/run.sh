#!/bin/bash
# Runs the value tests and `treadle stress` on Intel's CPU runtime and on Mesa's Rusticl.
# Both are unpacked into $DRIVERS, where no other program finds them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
bin=${BIN:-.venv/bin}
drivers=$(realpath -m "${DRIVERS:-.venv/drivers}")

if [[ ! -e $drivers/intel/etc/OpenCL/vendors ]]; then
    micromamba create --quiet --yes --prefix "$drivers/intel" --channel conda-forge intel-opencl-rt
fi

if [[ ! -e $drivers/mesa/vendors/rusticl.icd ]]; then
    mkdir -p "$drivers/mesa/vendors"
    $(((EUID)) && echo sudo) apt-get update -qq
    (cd "$drivers/mesa" && apt-get download -qq mesa-opencl-icd && dpkg -x ./*.deb .)
    # Only the libraries that it needs are installed, as the package itself would register it.
    $(((EUID)) && echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get satisfy -qq \
        --no-install-recommends "$(dpkg-deb --field "$drivers"/mesa/*.deb Depends)" >/dev/null
    ls "$drivers"/mesa/usr/lib/*/libRusticlOpenCL.so.1 >"$drivers/mesa/vendors/rusticl.icd"
fi

# The PoCL of pyopencl's wheel is always listed, so it is told to offer no device.
export POCL_DEVICES=none RUSTICL_ENABLE=llvmpipe

check() {
    export OCL_ICD_VENDORS=$2
    "$bin/python" -m treadle devices | tee "$drivers/found"
    grep -q "^opencl:0 .*$1" "$drivers/found"
    "$bin/pytest" -p drivers.refusals -k "opencl or separate" "${@:3}"
    "$bin/python" -m treadle stress --device opencl --seconds "${STRESS_SECONDS:-30}"
}

(($#)) || set -- tests/workloads/test_{values,functions,numpy_surface,random_pipelines}.py
# Intel's runtime needs a newer C++ library than Debian's.
LD_LIBRARY_PATH=$drivers/intel/lib check Intel "$drivers/intel/etc/OpenCL/vendors" "$@"
check rusticl "$drivers/mesa/vendors" "$@"
