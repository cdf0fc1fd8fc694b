PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-services test-cuda gpu lint docs generate bench bench-cuda

demo: $(VENV)/.core
	$(BIN)/stemloop demo

test: $(VENV)/.dev
	$(PARALLEL)

# The examples' and benchmarks' code; then the real demo, from a wheel and at staleness 2.
test-slow: $(VENV)/.dev
	$(PARALLEL) -m "slow and not learns"
	$(PARALLEL) -m learns

# Against real MLflow, Ray and Kubernetes API servers, which the tests start, and Chromium; and
# the Tinker cookbook's recipes. .ci/run shows how to install Chromium and the Kubernetes server.
test-services: $(VENV)/.cookbook
	$(PARALLEL) -m service

test-cuda: $(VENV)/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'no CUDA device')"
	$(BIN)/pytest -q -m cuda

gpu: test-cuda
	$(BIN)/python -m benchmarks.training.gpu $(ARGS)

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
