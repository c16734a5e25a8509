PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The peer's newest passes run on this torch, though its wheel asks for a later one.
PEER := .cache/executorch-1.6.0
FUZZ_EXAMPLES ?= 20000

.PHONY: demo test lint bench fuzz

demo: $(VENV)/.installed
	$(BIN)/rewrite-engine demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: $(VENV)/.installed-bench $(PEER)
	$(BIN)/python -m benchmarks $(or $(ARGS),permutes)

fuzz: $(VENV)/.installed-test
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/python -m pytest -n 2 -m fuzz $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

$(PEER): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ executorch==1.6.0
