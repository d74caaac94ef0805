# The default image uses a GPU if it is given one, and the CPU otherwise:
#   docker build -t bids-connharm .
# One for cards older than Turing, such as the V100, and for drivers for CUDA 12:
#   docker build -t bids-connharm:cu126 --build-arg VARIANT=cu126 .
# A smaller one, for the CPU alone:
#   docker build -t bids-connharm:cpu --build-arg VARIANT=cpu .
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

LABEL org.opencontainers.image.title="bids-connharm" \
      org.opencontainers.image.description="Assemble, harmonize and classify multi-site brain connectomes" \
      org.opencontainers.image.licenses="BSD-3-Clause"

ENV PATH=/opt/venv/bin:$PATH \
    LANG=C.UTF-8 \
    MPLCONFIGDIR=/opt/cache/matplotlib \
    NUMBA_CACHE_DIR=/opt/cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TEMPLATEFLOW_HOME=/opt/cache/templateflow

ARG VARIANT=cuda
ARG CPU_TORCH_SOURCE
ARG CU126_TORCH_SOURCE
COPY scripts/install_in_image.sh constraints*.txt pyproject.toml /src/
# The secret is a certificate bundle, for a network whose proxy pip would not trust.
RUN --mount=type=secret,id=ca,required=false sh /src/install_in_image.sh dependencies

# Only this layer is built again after a change to the code.
ARG FETCH_ATLAS=yes
COPY . /src
RUN --mount=type=secret,id=ca,required=false sh /src/install_in_image.sh package

# Writable even when the root is not.
VOLUME /tmp
ENTRYPOINT ["bids-connharm"]
CMD ["--help"]
