# Both images must be Debian or Ubuntu with the same Python, 3.11 or newer. BUILD_IMAGE also needs g++.
ARG BASE_IMAGE=python:3.12-slim-bookworm
ARG BUILD_IMAGE=python:3.12-bookworm

FROM ${BUILD_IMAGE} AS build
COPY . /source
RUN python3 -m venv /tmp/venv && /tmp/venv/bin/pip wheel --no-deps --wheel-dir /dist /source

FROM ${BASE_IMAGE}
# cpu or cuda. CUDA's libraries come with torch, and the driver comes from the node.
# PyPI's torch is built for CUDA 13, which needs driver 580 or newer.
ARG DEVICE=cpu
# An index to take torch from, such as PyTorch's own for its much smaller CPU build.
ARG TORCH_INDEX=
COPY pyproject.toml constraints.txt docker/install-dependencies.sh /opt/kvbaton/setup/
RUN sh /opt/kvbaton/setup/install-dependencies.sh "$DEVICE" "$TORCH_INDEX"
COPY --from=build /dist /opt/kvbaton/setup/
RUN /opt/kvbaton/bin/pip install --no-cache-dir --no-deps /opt/kvbaton/setup/*.whl
ENV PATH=/opt/kvbaton/bin:$PATH HOME=/tmp USER=kvbaton PYTHONUNBUFFERED=1 KVBATON_DEVICE=$DEVICE \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
USER 10001:10001
# Process 1 loses a SIGTERM that comes before its handler is set, unless the signal is blocked.
ENTRYPOINT ["env", "--block-signal=TERM", "kvbaton"]
