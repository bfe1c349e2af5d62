# SPDX-License-Identifier: Apache-2.0
# Two targets: `operator`, which is small and has no torch, and `engine`. docs/install.md shows the builds.

# Any Debian-like image whose python3 is 3.11 or 3.12 and has the venv module.
ARG BASE=python:3.11-slim

FROM $BASE AS python
RUN python3 -m venv /opt/hostler
ENV PATH=/opt/hostler/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

# The dependencies get layers of their own, which a change to the source leaves alone.
FROM python AS wheel
RUN pip install hatchling
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY charts charts
COPY crds crds
COPY engine engine
COPY kernels kernels
COPY operator operator
RUN hatchling build --target wheel --directory /wheel \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*p["dependencies"], sep="\n", file=open("/operator.txt", "w")); \
print(*p["dependencies"], *p["optional-dependencies"]["engine"], sep="\n", file=open("/engine.txt", "w"))'

FROM python AS operator
COPY --from=wheel /operator.txt /opt/requirements.txt
RUN pip install --requirement /opt/requirements.txt
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
# The user has no entry in /etc/passwd, so its name comes from the environment.
USER 10001:10001
ENV USER=hostler HOME=/tmp
ENTRYPOINT ["hostler"]
CMD ["operator"]

FROM python AS engine
# Triton builds its launchers with a C compiler, against Python's headers.
RUN headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev $(test -f "$headers/Python.h" || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*
# `cuda`; `cpu` for a build that is several GB smaller; or `cu126` for a V100, which CUDA 13 has dropped.
ARG TORCH=cuda
ARG TORCH_VERSION=2.13.0
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_CU126_INDEX=https://download.pytorch.org/whl/cu126
COPY --from=wheel /engine.txt /opt/requirements.txt
RUN case "$TORCH" in \
      cuda) ;; \
      cpu) pip install --no-deps --no-index "torch==$TORCH_VERSION+cpu" \
        || pip install --no-deps --index-url "$TORCH_CPU_INDEX" "torch==$TORCH_VERSION" ;; \
      cu126) pip install --index-url "$TORCH_CU126_INDEX" "torch==$TORCH_VERSION" ;; \
      *) echo "TORCH must be cuda, cpu or cu126" >&2; exit 1 ;; \
    esac \
    && pip install "torch==$TORCH_VERSION" --requirement /opt/requirements.txt
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
USER 10001:10001
# Some device plugins mount the driver under /usr/local/nvidia and leave the rest to the image.
ENV USER=hostler HOME=/tmp \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["hostler-engine"]
