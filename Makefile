# Every target makes the virtual environment that it needs. ARGS goes to the program that it runs.
PYTHON ?= python3
VENV ?= .venv$(if $(filter-out cpu,$(DEVICE)),-$(DEVICE))
BIN := $(VENV)/bin
PINS ?=
# cpu, cuda or tpu: where `make test` and `make bench` run.
export DEVICE ?= cpu
PINS += $(if $(filter cuda,$(DEVICE)),"jax[cuda13]") $(if $(filter tpu,$(DEVICE)),"jax[tpu]")
# A TPU belongs to one process. Several can share a GPU, with each other and with torch, if none takes all its memory.
WORKERS = $(if $(filter tpu,$(DEVICE)),-n 0,-n auto --maxprocesses 4)
export XLA_PYTHON_CLIENT_PREALLOCATE = false
# pip compiles nothing here, so without Python's own cache every process would compile jax and torch anew.
unexport PYTHONDONTWRITEBYTECODE
OLDEST = $(shell grep -oE '"(jax|optax|flax)>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/')

.PHONY: example test test-h100 test-oldest lint docs check-wheel bench bench-h100 bench-models

example: $(VENV)/installed-examples
	$(BIN)/python examples/retrieval.py $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q $(WORKERS) $(ARGS)

# The tests of bytes and kernels, compiled for an H100 that is not there.
test-h100: $(VENV)-h100/installed-h100
	DEVICE=h100 $(VENV)-h100/bin/python -m pytest -q $(WORKERS) -m counts tests $(ARGS)

# The lower bounds of pyproject.toml.
test-oldest:
	$(MAKE) test VENV=$(VENV)-oldest PINS="$(OLDEST)"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

check-wheel: $(VENV)/installed-dev
	rm -rf dist
	$(BIN)/python -m build
	PYTHON=$(PYTHON) .ci/check-install dist/*.whl

# Peers must agree to the rounding of float32, and by default an accelerator rounds the inputs of a product further.
bench: $(VENV)/installed-benchmarks
	JAX_PLATFORMS=$(DEVICE) $(if $(filter-out cpu,$(DEVICE)),JAX_DEFAULT_MATMUL_PRECISION=highest) \
		$(BIN)/python -m benchmarks $(ARGS)

# JAX's CUDA plugin gets an environment of its own: on a machine with no GPU it would warn in every other run.
bench-h100: $(VENV)-h100/installed-h100
	JAX_PLATFORMS=cpu $(VENV)-h100/bin/python -m benchmarks --h100 $(ARGS)

# Other people's models pin old packages, and three of them would bring in TensorFlow or a cloud's clients.
bench-models: $(VENV)-models/installed-models
	JAX_PLATFORMS=cpu $(VENV)-models/bin/python -m benchmarks $(or $(SUITES),models) $(ARGS)

define install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
endef

$(VENV)/installed-%: pyproject.toml
	$(install)

$(VENV)-h100/installed-%: pyproject.toml
	$(install)

$(VENV)-models/installed-%: pyproject.toml
	$(install)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --no-deps \
		keras-hub==0.32.0 google-tunix==0.1.7 qwix==0.1.10
