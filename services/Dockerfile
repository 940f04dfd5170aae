# The coordinator, the worker, the pool's replicas and the command. Build it from the top of the checkout.
# BASE needs Python 3.11 or later with pip. Whatever it has already, such as another build of torch, is kept.
ARG BASE=python:3.11-slim
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies come first, so that a change of the code costs one small layer.
COPY pyproject.toml /src/
RUN python -c "import tomllib; project = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['volumes'], sep='\n')" \
      >/src/needed.txt && python -m pip install --quiet 'setuptools>=77' -r /src/needed.txt

COPY README.md /src/
COPY fedcore /src/fedcore
COPY services /src/services
RUN python -m pip install --quiet --no-deps --no-build-isolation /src && rm -r /src

# torch asks for the user's name. numpy's idle threads would spin beside torch's.
ENV USER=fedcore HOME=/tmp HF_HUB_DISABLE_TELEMETRY=1 OPENBLAS_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false
USER 10001:10001
WORKDIR /tmp
CMD ["fedcore", "--help"]
