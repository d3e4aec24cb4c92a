PYTHON ?= python3
BIN := .venv/bin

.PHONY: env demo test lint format benchmark

env: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: env
	$(BIN)/cacheoracle demo

test: env
	$(BIN)/python -m pytest -q -n auto

lint: env
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: env
	$(BIN)/python tools/benchmark.py
