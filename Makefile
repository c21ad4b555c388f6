PYTHON ?= python3
VERSION := $(shell cat .python-version)
BIN := .venv/bin
# uv finds or downloads that version of Python. If uv is not installed, any Python fetches it.
UV := $(or $(shell command -v uv),.uv/bin/uv)
export UV_SYSTEM_CERTS ?= true

.PHONY: setup demo test test-slow test-cluster lint speed
setup: .venv/.installed

.uv/bin/uv:
	@$(PYTHON) -m venv .uv && .uv/bin/python -m pip install --quiet uv || { \
	  echo "Install uv (https://docs.astral.sh/uv/), or a $(PYTHON) with venv and pip." >&2; exit 1; }

.venv/.python-$(VERSION): | $(UV)
	@$(UV) venv --quiet --clear --seed --python $(VERSION) .venv || { \
	  echo "milbench needs Python $(VERSION). Install it, so that python$(VERSION) is on PATH." >&2; exit 1; }
	@touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.python-$(VERSION) | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python \
	  --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: setup
	$(BIN)/milbench demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: setup
	$(BIN)/pytest -m slow

# Hosts in namespaces, `ray up`, killed nodes and drivers, full disks. It says what it needs.
test-cluster: setup
	$(BIN)/pytest tests/cluster --durations 0

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# `make speed ONLY="reading training"` runs those groups alone.
speed: setup
	cd benchmark && $(CURDIR)/$(BIN)/python -m speed $(ONLY)
