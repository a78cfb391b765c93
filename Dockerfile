# The targets are cpu, which is the default, and cuda. torch's CUDA wheels carry their own libraries.
# hadolint takes the TOKEN in TOKENWIRE_* for a secret.
# hadolint global ignore=DL3064
FROM python:3.11-slim-bookworm AS compiler
# Debian drops old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 TOKENWIRE_KERNEL_CACHE=/opt/tokenwire/kernels
WORKDIR /source
COPY scripts/install_torch scripts/
RUN python -m venv /opt/tokenwire

FROM compiler AS build-cuda
RUN scripts/install_torch /opt/tokenwire cuda
COPY . .
RUN scripts/install_server /opt/tokenwire

FROM compiler AS build-cpu
RUN scripts/install_torch /opt/tokenwire cpu
COPY . .
RUN scripts/install_server /opt/tokenwire

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --create-home --uid 10001 tokenwire && install -d -o tokenwire /cache
USER 10001
ENV PATH=/opt/tokenwire/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    TOKENWIRE_KERNEL_CACHE=/opt/tokenwire/kernels \
    TOKENWIRE_LISTEN=[::]:50051 \
    TOKENWIRE_HEALTH_LISTEN=[::]:50052 \
    TOKENWIRE_HTTP_LISTEN=[::]:8000 \
    TOKENWIRE_REPOSITORY=/repository
EXPOSE 8000 50051 50052
HEALTHCHECK --start-period=30m CMD ["tokenwire", "health", "--address", "127.0.0.1:50052"]
ENTRYPOINT ["tokenwire-server"]

FROM runtime AS cuda
# Triton compiles its launchers with a C compiler when the server starts.
USER 0
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001
# GKE mounts the driver's libraries in /usr/local/nvidia, and does not run ldconfig.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    TRITON_CACHE_DIR=/cache/triton
COPY --from=build-cuda /opt/tokenwire /opt/tokenwire

FROM runtime AS cpu
COPY --from=build-cpu /opt/tokenwire /opt/tokenwire
