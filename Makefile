BIN := .venv/bin
PYTHONS := $(if $(PYTHON),"$(PYTHON)",python3 python3.13 python3.12 python3.11 python3.14 /opt/homebrew/bin/python3)
# An Intel Python on Apple silicon gets no MLX. The kernel's version names the real processor.
IS_FIT := -c 'import platform as p, sys; sys.exit(sys.version_info < (3, 11) or ("ARM64" in p.version() and p.machine() == "x86_64"))'

.PHONY: env new-venv demo test test-emulated-gpu lint format benchmark

env:
	@$(BIN)/python $(IS_FIT) 2>/dev/null && test -e $(BIN)/pip || $(MAKE) --silent new-venv
	@$(MAKE) --silent .venv/.installed

new-venv:
	for python in $(PYTHONS); do \
		"$$python" $(IS_FIT) 2>/dev/null || continue; \
		rm -rf .venv; "$$python" -m venv .venv && touch .venv/.new && exit 0; rm -rf .venv; \
	done; \
	echo 'cacheoracle needs Python 3.11 or later, with venv, and on Apple silicon an arm64 one. Tried: $(PYTHONS).' >&2; \
	echo 'Install one (on a Mac: brew install python), or name one: make PYTHON=/path/to/python3' >&2; \
	exit 1

.venv/.installed: pyproject.toml constraints.txt
	echo 'Installing cacheoracle and its dependencies in .venv' >&2
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]' \
		|| { test ! -e .venv/.new || rm -rf .venv; exit 1; }
	rm -f .venv/.new
	touch $@

demo: env
	$(BIN)/cacheoracle demo

test: env
	$(BIN)/python -m pytest -q -n auto

test-emulated-gpu: env
	$(BIN)/python -m pytest -q -n auto --emulate-gpu

lint: env
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: env
	$(BIN)/python tools/benchmark.py
