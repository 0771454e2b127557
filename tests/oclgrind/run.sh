#!/bin/bash
# Runs inside.py with Oclgrind as the only OpenCL driver, after installing it if need be.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! command -v oclgrind >/dev/null; then
    $(((EUID)) && echo sudo) apt-get update -qq
    $(((EUID)) && echo sudo) env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends oclgrind >/dev/null
fi

# Optimised kernels use intrinsics that Oclgrind lacks. Two writes of one value are a race too.
PYOPENCL_NO_CACHE=1 oclgrind --data-races --uniform-writes --max-errors 1000000 \
    --build-options -cl-opt-disable .venv/bin/pytest tests/oclgrind/inside.py "$@"
