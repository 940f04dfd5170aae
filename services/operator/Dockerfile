# The operator and the doorkeeper, which need no torch. Build it from the top of the checkout.
# BASE needs Python 3.11 or later with pip.
ARG BASE=python:3.11-slim
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

COPY pyproject.toml services/operator/requirements.txt /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
      >/src/versions.txt && python -m pip install --quiet 'setuptools>=77' -r /src/requirements.txt -c /src/versions.txt

COPY README.md /src/
COPY fedcore /src/fedcore
COPY services /src/services
RUN python -m pip install --quiet --no-deps --no-build-isolation /src && rm -r /src

ENV HOME=/tmp OPENBLAS_NUM_THREADS=1
USER 10001:10001
WORKDIR /tmp
CMD ["fedcore-operator", "--help"]
