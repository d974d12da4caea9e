PYTHON ?= python3
BIN := .venv/bin
# Each of the two workers has a sandbox of its own.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile
CHART := charts/triton-lora-operator

.PHONY: help setup demo test test-slow lint generate bench images

help: ## Show this list
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: .venv/.installed ## Make .venv with everything for development

.venv/.installed: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps -r requirements-dev.txt
	$(BIN)/pip install -c requirements-dev.txt -e '.[sandbox]'
	@touch $@

demo: setup ## Roll out, update, break and revert an adapter under traffic
	$(BIN)/triton-lora demo

test: setup ## Unit tests, and rollouts on the sandbox
	$(PYTEST) -m 'not slow'

test-slow: setup ## Every task on the sandbox, and the demo from a wheel and from a git URL
	$(PYTEST) -m slow

lint: setup ## Style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup ## Write the CRDs from the models
	$(BIN)/triton-lora crds crds $(CHART)/files

bench: setup ## Measure what docs/performance.md reports
	$(BIN)/python -m benchmarks.rollout
	$(BIN)/python -m benchmarks.by_hand
	$(BIN)/python -m benchmarks.merge
	$(BIN)/python -m benchmarks.patch

REGISTRY ?= localhost
VERSION := $(shell sed -n 's/^appVersion: //p' $(CHART)/Chart.yaml)

images: ## Build the three images, named under REGISTRY
	for target in operator builder tensorrt-builder; do \
	  docker build --target $$target -t $(REGISTRY)/triton-lora-$$target:$(VERSION) . || exit; \
	done
