FROM python:3.11-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY scripts/install_torch scripts/
RUN python -m venv /opt/tokenwire && scripts/install_torch /opt/tokenwire cpu
COPY pyproject.toml README.md ./
COPY client client
COPY server server
ENV TOKENWIRE_KERNEL_CACHE=/opt/tokenwire/kernels
# Every instruction set is built now, so the final image needs no compiler.
RUN /opt/tokenwire/bin/pip install --no-cache-dir '.[server]' \
    && /opt/tokenwire/bin/python -m tokenwire_server.backends.batching.runners.native.build

FROM python:3.11-slim-bookworm
COPY --from=build /opt/tokenwire /opt/tokenwire
RUN useradd --create-home --uid 10001 tokenwire
USER 10001
ENV PATH=/opt/tokenwire/bin:$PATH \
    TOKENWIRE_KERNEL_CACHE=/opt/tokenwire/kernels \
    TOKENWIRE_LISTEN=0.0.0.0:50051
EXPOSE 50051
HEALTHCHECK --start-period=10m CMD ["tokenwire", "health"]
ENTRYPOINT ["tokenwire-server"]
