# Each target sets up what it needs in $(VENV). `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
# Installed only if $(VENV) has no torch.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=
# Where gpu-check leaves its results.
RESULTS ?= build/gpu-check

# A checkout's own build stays on this machine, so it compiles for the GPU that it has, if any.
ifeq ($(wildcard /dev/nvidiactl /dev/dxg /dev/kfd),)
build $(VENV)/.editable: export TORCH_EXT_GPU ?= none
else
build $(VENV)/.editable: export TORCH_CUDA_ARCH_LIST ?= native
endif

BIN := $(VENV)/bin
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"
PIP_INSTALL := $(BIN)/python -m pip install --quiet
CXX_SOURCES = $(shell find csrc tests bench -type f | grep -E '\.(h|cpp|cuh?)$$')
CHECKS := $(notdir $(wildcard .ci/check-*))

.PHONY: help demo test bench build setup lint format clean gpu-check wheels $(CHECKS)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' Makefile

demo: build ## Show what was built, check it and time it
	$(IN_VENV) python -m torch_ext

test: setup build ## Run the tests
	$(IN_VENV) python -m pytest $(PYTEST_ARGS)

bench: setup build ## Run the benchmarks
	$(IN_VENV) python -m bench

# Compiling before pip does so shows the progress; pip then finds the objects up to date.
build: $(VENV)/.torch ## Compile whatever has changed, and install in editable mode
	$(IN_VENV) python setup.py --quiet build_ext --inplace
	@$(MAKE) --no-print-directory --silent $(VENV)/.editable

setup: $(VENV)/.tools ## Install torch and the tools for tests and lint

lint: setup ## Check format, lint, layers and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports --no-cache
	PYTHONPATH=. $(BIN)/python .ci/lint_layers.py
	$(BIN)/mypy

format: setup ## Format all Python, C++ and CUDA
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

clean: ## Remove what was compiled
	rm -rf build torch_ext/_C.*.so torch_ext/_build.json

gpu-check: ## On a real GPU, offline, with the torch that is there: build, time, test, sanitize
	$(PYTHON) tests/gpu/check.py "$(RESULTS)"

wheels: ## Build a manylinux wheel in dist/ for each supported torch, and try it
check-newest: ## Build for CUDA against the newest supported torch, and run some of each test file
check-cuda: ## Compile with nvcc against torch 2.11, and import the result
check-hip: ## Compile the GPU sources through hipify for AMD and Hygon GPUs
check-gpu-budgets: ## Disassemble the GPU kernels, predict their speed, and check their budgets
check-torch: ## Build and test against torch 2.5, and 2.11 to 2.16
check-sanitizers: ## Test the ops under AddressSanitizer and UBSan
check-aarch64: ## Cross-compile for aarch64, and test under qemu
check-no-avx2: ## Test the ops on an emulated processor without AVX2
check-installs: ## Install from a folder, a wheel, an sdist and a git URL, with pip and uv

wheels $(CHECKS):
	PYTHON=$(PYTHON) .ci/$@

$(VENV)/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(PIP_INSTALL) "pip>=25.1" "setuptools>=70.1" ninja numpy
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(PIP_INSTALL) "$(TORCH)"
	touch $@

$(VENV)/.tools: pyproject.toml $(VENV)/.torch
	$(PIP_INSTALL) --group test --group lint
	touch $@

# The metadata names the torch of the build, so it is written again when torch changes.
$(VENV)/.editable: pyproject.toml _torch_ext_autoload.py torch_ext_build/metadata.py $(VENV)/.torch \
		$(wildcard $(VENV)/lib/python*/site-packages/torch-*.dist-info)
	$(IN_VENV) $(PIP_INSTALL) --no-build-isolation --editable .
	touch $@
