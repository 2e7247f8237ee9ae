# Each target makes its own virtual environment, and brings it up to date when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo

.PHONY: demo test lint docs notebooks ci

demo: $(DEMO_VENV)/installed-demo
	$(DEMO_VENV)/bin/jgraph demo -o out

test: $(VENV)/installed-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "not data and not pretrained"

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

ci:
	bash .ci/run

$(DEMO_VENV)/installed-demo: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q -e ".[demo,runtime,litert,notebook]"
	touch $@

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e ".[$*]"
	touch $@
