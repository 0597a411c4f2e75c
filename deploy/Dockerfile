# From the repository's root: docker build -f deploy/Dockerfile -t tailrace:local .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
# Debian drops a version when it ships a fix, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY src src
# Separated by commas.
ARG EXTRAS=""
RUN python -m venv /opt/tailrace \
    && /opt/tailrace/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM ${PYTHON_IMAGE} AS base
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home tailrace \
    && install -d -o 10001 -g 10001 /cache
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["tailrace"]
CMD ["--help"]

# Only with --target gpu: Triton compiles its launchers in C as it runs.
FROM base AS gpu
USER 0
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001

# Last, and so the default.
FROM base AS cpu
