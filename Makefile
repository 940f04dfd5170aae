PYTHON ?= python3
BIN := .venv/bin
BUILD ?= docker build
TAG ?= 0.2.0
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-slow test-cluster lint bench chaos golden docs images

demo: .venv/installed
	$(BIN)/fedcore demo

# Two files at a time, as many tests mostly wait. ARGS=-n0 runs them in one process.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

test-cluster: .venv/installed-dev
	$(BIN)/python -m tests.cluster $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

golden: .venv/installed-dev
	$(BIN)/python -m tests.golden $(ARGS)

docs: .venv/installed
	$(BIN)/python -m fedcore.spec.reference docs/reference/experiment.md fedcore.spec.experiment:Experiment
	$(BIN)/python -m fedcore.spec.reference docs/reference/data-formats.md fedcore.spec.dataset:DatasetSpec
	$(BIN)/python -m fedcore.spec.reference docs/reference/site-configuration.md fedcore.site.config:SiteFile
	$(BIN)/python -m fedcore.kube.crd

images:
	$(BUILD) -f services/Dockerfile $(BASE:%=--build-arg BASE=%) --label version=$(TAG) -t $(REGISTRY:%=%/)fedcore:$(TAG) .
	$(BUILD) -f services/operator/Dockerfile $(OPERATOR_BASE:%=--build-arg BASE=%) --label version=$(TAG) \
		-t $(REGISTRY:%=%/)fedcore-operator:$(TAG) .

# Debian's Python makes no pip of its own in a venv unless python3-venv is installed; the system's pip then adds one.
$(BIN)/pip:
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip; }

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# sam2 is built against the torch that is already here: an isolated build would download another.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --upgrade setuptools wheel
	SAM2_BUILD_CUDA=0 $(BIN)/pip install --quiet --no-build-isolation --editable '.[dev,mlflow,onnx,sam2,volumes]'
	touch $@
