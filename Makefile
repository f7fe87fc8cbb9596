PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint

example: .venv/installed
	$(BIN)/python cli.py replay --log examples/ads.csv.gz --out out

test: .venv/installed-dev
	$(BIN)/python -m compileall -q policies replay simulator
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ .venv/installed
