PYTHON ?= python3
BIN := .venv/bin
EXTRAS := policy,box2d,mujoco,vizdoom,segmentation,export,scores,serve,examples,benchmark,dev
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow lint bench

setup: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	touch $@

demo: setup
	$(BIN)/accelerate launch recipes/ftr.py

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

bench: setup
	$(BIN)/python -m benchmarks.speed

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
