PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CXX_SOURCES := $(shell find csrc -type f)
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q
CONFIGURE := cmake -GNinja -S . -DSTAGEBENCH_CUDA=OFF -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
  -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test test-libraries lint types bench bench-once bench-check bench-baseline sanitize test-neon test-sixteen-lanes release-check \
  build-apple gpu-check gpu-check-dry

run: $(INSTALLED)
	$(BIN)/python -m stagebench.run --compiled

test: .venv/dev
	OMP_NUM_THREADS=1 $(PYTEST) -n 2 --dist loadfile

# Unchanged models and optimisers from public packages, and the GPU tests on a simulated device.
test-libraries: .venv/libraries
	OMP_NUM_THREADS=1 $(PYTEST) -n 2 --dist loadfile tests/libraries

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp %.cu,$(CXX_SOURCES) $(wildcard tests/emulated/*))

# mypy finds a package by its folder's name, so kernels/ gets a link under its import name.
types: .venv/dev
	mkdir -p build/mypy && ln -sfn ../../kernels build/mypy/stagebench_kernels
	MYPYPATH=build/mypy $(BIN)/mypy -p stagebench -p stagebench_kernels

bench: .venv/bench
	$(PYTEST) bench --ratios build/bench.json $(BENCH)

bench-once: .venv/bench
	$(PYTEST) bench --benchmark-disable

bench-check: .venv/dev
	$(BIN)/python -m bench.check $(BASELINE)

# Keeps the last `make bench` as this CPU model's baseline, and writes docs/performance.md from it.
bench-baseline: .venv/dev
	$(BIN)/python -m bench.document build/bench.json

# A copy of the kernels, built with the sanitizers, comes first on the path. CPython itself leaks at exit.
SANITIZED := build/sanitize/path/stagebench_kernels
sanitize: .venv/dev
	$(CONFIGURE) -B build/sanitize -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	cmake --build build/sanitize
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r kernels/. build/sanitize/_native*.so $(SANITIZED)
	PYTHONPATH=$(dir $(SANITIZED)) OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(PYTEST) --capture=sys tests/native tests/attention/test_kernels.py -k "not triton"

# The plugin decides which kernels run, so one value of the `isa` fixture is enough.
EMULATED := OMP_NUM_THREADS=1 $(PYTEST) -p tests.emulated.plugin tests/native \
  --ignore tests/native/test_boundary.py -k "not avx"

test-neon: .venv/dev
	cmake -GNinja -S tests/emulated -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/neon
	$(EMULATED) --server "qemu-aarch64 build/neon/server"

test-sixteen-lanes: .venv/dev
	cmake -GNinja -S tests/emulated -B build/sixteen-lanes
	cmake --build build/sixteen-lanes
	$(EMULATED) --server build/sixteen-lanes/server

# Compiles and links the whole module for Apple silicon, on any machine. It runs nothing.
build-apple: .venv/apple
	$(CONFIGURE) -B build/apple --toolchain scripts/apple_silicon.cmake
	cmake --build build/apple

# With the machine's own Python and packages, since it may have no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

gpu-check-dry: .venv/dev
	$(BIN)/python scripts/gpu_check.py --dry

release-check: .venv/dev
	$(BIN)/python scripts/check_release.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py constraints.txt CMakeLists.txt $(CXX_SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

# These leave the package alone, since installing an extra would build it again.
.venv/dev: $(INSTALLED)
	$(PIP_INSTALL) "pip>=25.1"
	$(PIP_INSTALL) --group dev
	touch $@

.venv/libraries: .venv/dev
	$(PIP_INSTALL) --group libraries
	touch $@

.venv/apple: .venv/dev
	$(PIP_INSTALL) --group apple
	touch $@

.venv/bench: .venv/libraries
	$(PIP_INSTALL) jax
	touch $@
