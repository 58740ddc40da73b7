# One image for every role. Build it from the repository's root:
#   docker build --file deploy/Dockerfile --tag kvrelay:0.2.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# PyPI's torch for Linux is the CUDA build, which is several gigabytes larger.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/kvrelay/bin:$PATH
WORKDIR /src
RUN python -m venv /opt/kvrelay

# The dependencies get a layer of their own, which a change to the source leaves cached.
COPY pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['otel'], sep='\n')" > requirements.txt \
    && pip install --no-deps --index-url "$TORCH_INDEX" "$(grep '^torch==' requirements.txt)" \
    && pip install --requirement requirements.txt

COPY README.md LICENSE ./
COPY client client
COPY services services
RUN pip wheel --no-deps --wheel-dir dist . && pip install --no-deps dist/*.whl

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/kvrelay kvrelay \
    && install --directory --owner kvrelay --group kvrelay /var/cache/kvrelay
COPY --from=build /opt/kvrelay /opt/kvrelay

# Only /var/cache/kvrelay and /tmp are written to. The kernels are compiled for the CPU
# that runs them, so they are cached at the first start and not built into the image.
ENV PATH=/opt/kvrelay/bin:$PATH \
    KVRELAY_CACHE=/var/cache/kvrelay \
    HF_HOME=/var/cache/kvrelay/huggingface \
    NUMBA_CACHE_DIR=/var/cache/kvrelay/numba \
    KVRELAY_HOST=0.0.0.0
# A number, because Kubernetes cannot check `runAsNonRoot` against a name.
USER 10001:10001
EXPOSE 50051 8000
ENTRYPOINT ["kvrelay"]
CMD ["serve", "--http-port=8000"]
