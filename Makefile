PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The peer's newest passes run on this torch, though its wheel asks for a later one.
PEER := .cache/executorch-1.6.0
# The commit that the benchmarks hold the engine's speed, bytes and memory against.
RELEASED := .cache/released-3f11fb6
FUZZ_EXAMPLES ?= 20000
LOWEST := .cache/lowest
NEWEST := .cache/newest
PYTEST := -m pytest -n 2 --dist worksteal -m 'not long'

.PHONY: demo test test-bounds test-lowest test-newest lint bench fuzz

demo: $(VENV)/.installed
	$(BIN)/rewrite-engine demo

test: $(VENV)/.installed-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-bounds: test-lowest test-newest

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python $(PYTEST) -p without_executorch $(ARGS)

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/python $(PYTEST) $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache --no-logo

# Hundreds of processes import the engine, and without bytecode each would compile it again.
bench: $(VENV)/.installed-bench $(PEER) $(RELEASED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks $(or $(ARGS),permutes)

fuzz: $(VENV)/.installed-test
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/python -m pytest -n 2 -m 'fuzz or long' $(ARGS)

$(BIN)/python $(LOWEST)/bin/python $(NEWEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

# The `test` extra without ExecuTorch, which needs a later numpy.
$(LOWEST)/.installed: pyproject.toml constraints-lowest.txt | $(LOWEST)/bin/python
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints-lowest.txt --editable . \
		build expecttest hypothesis pytest pytest-xdist 'setuptools>=77' timm torchvision transformers
	touch $@

# Torch comes first and is held, or ExecuTorch would pick an older one. A torch past the upper bound
# in pyproject.toml stops this with a conflict: raise the bound, and keep it if the tests pass.
$(NEWEST)/.installed: pyproject.toml | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --upgrade torch
	$(NEWEST)/bin/python -m pip freeze | grep '^torch==' > $(NEWEST)/torch.txt
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager \
		--constraint $(NEWEST)/torch.txt --editable '.[test]'
	touch $@

$(PEER): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ executorch==1.6.0

.cache/released-%:
	mkdir -p $@.partial
	git archive --output $@.partial/source.tar $* rewrite_engine rules frontends
	tar -xf $@.partial/source.tar -C $@.partial
	mv $@.partial $@
