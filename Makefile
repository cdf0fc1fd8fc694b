PYTHON ?= python3
VENV ?= .venv
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
BIN := $(VENV)/bin
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-services gpu gpu-wheels lint docs generate bench bench-cuda

demo: $(VENV)/.core
	$(BIN)/stemloop demo

test: $(VENV)/.dev
	$(PARALLEL)

# The examples' and benchmarks' code; then the real demo, from a wheel and at staleness 2.
test-slow: $(VENV)/.dev
	$(PARALLEL) -m "slow and not learns"
	$(PARALLEL) -m learns

# Against real MLflow, Ray and Kubernetes API servers, llama.cpp and Ollama, which the tests start,
# and Chromium; and the Tinker cookbook's recipes. .ci/run shows how to install those programs.
test-services: $(VENV)/.cookbook
	$(PARALLEL) -m service

# The CUDA tests and the benchmark. With wheels, the machine's own Python runs and nothing installs.
ifeq ($(wildcard .gpu-wheels),)
gpu: $(VENV)/.dev
	$(BIN)/python scripts/gpu.py $(ARGS)
else
gpu:
	$(PYTHON) scripts/gpu.py $(ARGS)
endif

# For a GPU machine with no network. GPU_PYTHON is the version of its Python.
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2014 _2_17 _2_24 _2_28,--platform manylinux$(glibc)_$(GPU_ARCH)) \
		-r scripts/gpu-wheels.txt -c constraints.txt -d .gpu-wheels/new
	rm -rf .gpu-wheels/$(GPU_PYTHON) && mv .gpu-wheels/new .gpu-wheels/$(GPU_PYTHON)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link or anchor fails the build.
docs: $(VENV)/.dev
	$(BIN)/zensical build --clean --strict

# The files that are made from the source: the options' types and most of docs/reference/.
generate: $(VENV)/.dev
	$(BIN)/python -m scripts.generate_options
	$(BIN)/python -m scripts.generate_reference
	PYTHONPATH=tests $(BIN)/python -m scripts.generate_models

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.training.step $(ARGS)

bench-cuda: $(VENV)/.dev
	$(BIN)/python -m benchmarks.training.step --device cuda --steps 8 $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or newer is needed: make PYTHON=...')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	@touch $@ $(VENV)/.core

# Only what the two recipes import.
$(VENV)/.cookbook: $(VENV)/.dev
	$(BIN)/pip install -q --no-deps tinker-cookbook==0.8.1 chz==0.4.0 typing-inspect==0.9.0 \
		termcolor==3.4.0 blobfile==4.0.0 pycryptodomex==3.24.2 lxml==6.2.1 pylatexenc==2.11
	@touch $@
