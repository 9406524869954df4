PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HAS_GPU := import sys, torch; sys.exit(not torch.cuda.is_available())
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# The tests that run a second time, through Python's kernels. On a GPU, that is all of them.
WITHOUT_REGISTRY = $$($(BIN)/python -c '$(HAS_GPU)' || echo -m dispatch)

.PHONY: demo registry test lint bench

# The registry is optional, so the demo goes on if its build fails.
demo: $(VENV)/.installed
	-$(BIN)/python -m fused_act build
	$(BIN)/python -m fused_act

registry: $(VENV)/.installed-dev
	$(BIN)/python -m fused_act build

test: registry
	$(PYTEST)
	FUSED_ACT_NATIVE=0 $(PYTEST) $(WITHOUT_REGISTRY)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.headlines

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[cute]' numpy  # torch warns without NumPy
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@
