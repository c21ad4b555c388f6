PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint speed
setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/milbench demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# `make speed ONLY="reading training"` runs those groups alone.
speed: setup
	cd benchmark && ../$(BIN)/python -m speed $(ONLY)
