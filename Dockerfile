# The official vLLM image, plus our wheel. Add @sha256:... to pin it for attestation.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

# Built on the same image, so that the wheel matches its Python, libc and OpenSSL.
FROM ${VLLM_IMAGE} AS wheel
# Ubuntu keeps only the newest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libssl-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN sh docker/build-wheel.sh /wheel

FROM ${VLLM_IMAGE}
# `vllm-cc link` runs `ip`.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends iproute2 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    --mount=type=bind,source=docker,target=/docker \
    python3 /docker/install_wheel.py /wheel/*.whl
COPY --chmod=755 docker/healthcheck.py /usr/local/bin/vllm-cc-healthcheck

# The same as --cc-aware, but it survives a new entry point, and --no-cc-aware still wins.
ENV VLLM_CC_AWARE=1
