# A peer, a SuperNode or a SuperLink, for amd64 and arm64. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t flower-dsgdam:cpu .
#
# For a GPU, specify a base image with Python 3.11 or later with a CUDA build of torch and torchvision:
#
#   docker build -f deploy/Dockerfile -t flower-dsgdam:cuda --build-arg BASE=IMAGE .
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

USER root
# PyPI's torch installs several GB of CUDA libraries, so a base without torch gets the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1
RUN python3 -c "import torch, torchvision" 2>/dev/null \
    || python3 -m pip install --index-url "${TORCH_INDEX}" "torch>=2.9" "torchvision>=0.24"

COPY pyproject.toml README.md LICENSE /usr/src/flower_dsgdam/
COPY flower_dsgdam /usr/src/flower_dsgdam/flower_dsgdam
# Compose may run the image as the bundle's owner, so the state directory is world-writable.
RUN python3 -m pip install /usr/src/flower_dsgdam \
    && install -d -m 1777 /var/lib/dsgdam

ENV HOME=/var/lib/dsgdam USER=dsgdam PYTHONUNBUFFERED=1 \
    FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
USER 1000:1000
WORKDIR /var/lib/dsgdam
EXPOSE 7400
# The manifests specify complete command lines, which the base image's entry point must not wrap.
ENTRYPOINT []
CMD ["dsgdam", "--help"]
