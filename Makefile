PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# One test process for each core, but no more than memory allows: compiling a stock kernel takes up to 3 GB.
WORKERS ?= $(shell $(BIN)/python -c "from cutlass_ops.compiler.pool import default_workers as w; print(w())")
# The GPU tests also cover CuPy, JAX and ResNet, which are of no use without a driver.
GPU_PACKAGES := $(if $(shell command -v nvidia-smi),cupy-cuda13x 'jax[cuda13]' torchvision)

.PHONY: demo test sweep sanitize lint benchmark

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -n $(WORKERS)

sweep: $(READY)
	$(BIN)/python -m pytest -n $(WORKERS) -m sweep

sanitize: $(READY)
	$(BIN)/python -m pytest -m sanitize

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,torch]' $(GPU_PACKAGES)
	touch $@
