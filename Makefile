# Each target makes its own virtual environment, and brings it up to date when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo

.PHONY: demo test lint docs notebooks gpu gpu-compile ci

demo: $(DEMO_VENV)/installed-demo
	$(DEMO_VENV)/bin/jgraph demo -o out

test: $(VENV)/installed-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "not data and not pretrained and not exhaustive"

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed-dev
	$(VENV)/bin/python -m tests.api_page
	$(VENV)/bin/python -m tests.formats.ops_page

# Runs the notebooks and stores their outputs.
notebooks: $(VENV)/installed-dev
	$(VENV)/bin/python .ci/notebooks.py --store

# The GPU's tests and benchmarks, with no download of models.
gpu: .venv-gpu/installed
	.venv-gpu/bin/python -c "import jax; jax.devices('gpu')"
	.venv-gpu/bin/pytest -q -m gpu
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv-gpu/bin/python -m benchmarks.gpu

# Compiles every op, preset and target for a GPU, on a Linux machine that has none.
gpu-compile: .venv-cuda-compiler/installed
	.venv-cuda-compiler/bin/python -m tests.backends.compile_for_gpu

ci:
	bash .ci/run

# CUDA's plugin complains at every start where there is no GPU, so it stays out of the main environment.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q -e ".[$*]"
	touch $@

$(DEMO_VENV)/installed-demo: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q -e ".[demo,runtime,litert,notebook]"
	touch $@

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e ".[$*]"
	touch $@
