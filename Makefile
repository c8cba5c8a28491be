PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup lock lock-upgrade demo test test-gpu test-slow lint reference

setup: $(READY)

$(READY): constraints.txt pyproject.toml setup.py $(wildcard patchline/loaders/probe/extension/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# `lock` keeps the pinned versions that pyproject.toml still allows, and `lock-upgrade` takes the newest.
lock-upgrade: LOCK_FLAGS := --upgrade
lock lock-upgrade:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --quiet --no-annotate \
		--custom-compile-command 'make lock' --output-file constraints.txt $(LOCK_FLAGS)

demo: $(READY)
	$(BIN)/patchline embed samples -o demo-features
	$(BIN)/python -c "import pandas; print(pandas.read_parquet('demo-features'))"
	$(BIN)/patchline search demo-features "a cup of coffee" --html demo.html

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 3

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

test-slow: $(READY)
	$(BIN)/pytest -m slow -s

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/python -m docs.make_reference
