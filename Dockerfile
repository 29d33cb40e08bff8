# The sidecar's image: ddpwatch and a CPU torch, whose store carries the exchange between pods.
# The base needs glibc, and Python 3.10 or later with venv. See docs/recipes/kubernetes.md.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
# For a mirror, or a folder of wheels. pip reads them itself, and the final image keeps none.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ARG TORCH_VERSION=2.13.0
ENV PATH=/opt/ddpwatch/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# "+cpu" matters: under the same version, PyPI has a build that brings gigabytes of CUDA.
RUN python3 -m venv /opt/ddpwatch \
    && pip install --no-deps --index-url "$TORCH_INDEX_URL" "torch==$TORCH_VERSION+cpu" \
    && rm -rf /opt/ddpwatch/lib/python3*/site-packages/torch/include \
        /opt/ddpwatch/lib/python3*/site-packages/torch/test

COPY pyproject.toml README.md LICENSE /source/
COPY ddpwatch /source/ddpwatch
RUN pip install "/source[otlp]"

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="ddpwatch" \
    org.opencontainers.image.description="A watchdog for PyTorch training" \
    org.opencontainers.image.licenses="MIT"
COPY --from=build /opt/ddpwatch /opt/ddpwatch
# Any user may write here, since a sidecar runs as whichever user the trainer does.
RUN mkdir -m 1777 /var/lib/ddpwatch
WORKDIR /var/lib/ddpwatch
ENV PATH=/opt/ddpwatch/bin:$PATH
# A number, so that Kubernetes can verify runAsNonRoot.
USER 1000:1000
ENTRYPOINT ["ddpwatch"]
CMD ["--help"]
