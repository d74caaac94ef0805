#!/bin/sh
# The steps that the Dockerfile and singularity.def share, on Debian 12 with the sources in /src.
# usage: install_in_image.sh dependencies|package
set -eu
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
cd /src

dependencies() {
    case $VARIANT in
    cuda) constraints="constraints-cuda.txt" ;;
    cu126) constraints="constraints-cu126.txt" torch_source=${CU126_TORCH_SOURCE:-} ;;
    cpu) constraints="constraints.txt" torch_source=${CPU_TORCH_SOURCE:-} ;;
    *) echo "VARIANT is cuda, cu126 or cpu, not $VARIANT." >&2 && exit 2 ;;
    esac
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends ca-certificates mrtrix3 python3 python3-venv
    rm -rf /var/lib/apt/lists/*
    python3 -m venv /opt/venv
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi
    # PyPI has the default build of torch alone, but the CUDA libraries of every build.
    if [ "$VARIANT" != cuda ]; then
        pip install --no-deps "${torch_source:---index-url=https://download.pytorch.org/whl/$VARIANT}" \
            "$(grep '^torch==' constraints.txt)+$VARIANT"
    fi
    python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <pyproject.toml >requirements.txt
    pip install -c "$constraints" -r requirements.txt setuptools
}

package() {
    pip install --no-deps --no-build-isolation .
    pip check
    if [ -s /run/secrets/ca ]; then export REQUESTS_CA_BUNDLE=/run/secrets/ca; fi
    # Without the default atlas the image still works, and a run that needs it says so.
    if [ "$FETCH_ATLAS" != yes ] || ! bids-connharm fetch; then echo "The image will lack the default atlas." >&2; fi
    # The demo tests the image, and leaves compiled kernels and a list of fonts in the caches.
    bids-connharm demo demo --cv 2 --nprocs 1
    chmod -R a+rX /opt/cache
    rm -r /src
}

case $1 in
dependencies) dependencies ;;
package) package ;;
*) exit 2 ;;
esac
