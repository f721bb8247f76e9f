PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CXX_SOURCES := $(shell find csrc -type f)
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test lint types

run: $(INSTALLED)
	$(BIN)/python -m stagebench.run --compiled

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: $(INSTALLED) types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter-out %.txt %.cmake,$(CXX_SOURCES))

# mypy finds a package by its folder's name, so kernels/ gets a link under its import name.
types: $(INSTALLED)
	mkdir -p build/mypy && ln -sfn ../../kernels build/mypy/stagebench_kernels
	MYPYPATH=build/mypy $(BIN)/mypy -p stagebench -p stagebench_kernels

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py constraints.txt CMakeLists.txt $(CXX_SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --editable '.[dev,ray]'
	touch $@
