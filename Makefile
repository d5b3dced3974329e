MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile

# pip skips compiling, so Python must keep what it compiles, or every start takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-full lint

serve: .venv/installed
	$(BIN)/python -m engine serve $(MODEL) $(ARGS)

test: lint
	$(PYTEST)

test-full: lint
	$(PYTEST) -m ""

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --no-deps text-generation==0.7.0  # its own pins would downgrade transformers
	touch $@
