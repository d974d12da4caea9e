PYTHON ?= python3
BIN := .venv/bin
# tests/scheduling.py shares the tests out between the two workers.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup
CHART := charts/triton-lora-operator

.PHONY: help setup demo test test-slow test-release test-gpu soak e2e e2e-kind lint generate bench images

help: ## Show this list
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: .venv/.installed ## Make .venv with everything for development

.venv/.installed: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps -r requirements-dev.txt
	$(BIN)/pip install -c requirements-dev.txt -e '.[sandbox]'
	@touch $@

# The tests check our TensorRT calls against NVIDIA's bindings. They exist for Linux only.
BINDINGS := $(if $(filter Linux,$(shell uname)),.venv/tensorrt-bindings/10 .venv/tensorrt-bindings/11)
.venv/tensorrt-bindings/10: RELEASE = 10.16.1.11
.venv/tensorrt-bindings/11: RELEASE = 11.4.0.106
$(BINDINGS): | setup
	$(BIN)/pip install --quiet --no-deps --only-binary=:all: --target $@ tensorrt-cu12-bindings==$(RELEASE)

demo: setup ## Roll out, update, break and revert an adapter under traffic
	$(BIN)/triton-lora demo

test: setup $(BINDINGS) ## Unit tests, and rollouts on the sandbox
	$(PYTEST) -m 'not slow and not release and not gpu'

test-slow: setup ## The longer stories on the sandbox, and real vLLM
	$(PYTEST) -m 'slow and not release'

test-release: setup ## The longest stories, every task, and the demo from a wheel and from a git URL
	$(PYTEST) -m release

test-gpu: setup ## Build, run and compare real TensorRT engines; skips without a GPU
	$(BIN)/pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu_modes

SUITE = $(BIN)/pytest tests/node/suite -m 'not release' $(ARGS)

SOAK ?= 20

soak: setup ## Faults, simulated and real, and fuzzing, for much longer than in CI
	SOAK=$(SOAK) $(PYTEST) tests/chaos tests/simulation tests/fuzz tests/router
	$(BIN)/python -m benchmarks.soak

e2e: setup ## Services and the charts on a real kubelet; needs root and cgroup v1
	$(BIN)/python -m tests.node.machine $(SUITE)
	$(BIN)/pytest --quiet tests/node/machine

e2e-kind: setup ## The same suite on kind, with the real images; needs Linux, Docker, kind and sudo
	$(BIN)/python -m tests.node.kind $(SUITE)

lint: setup ## Style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup ## Write the CRDs, docs/reference and deploy/
	$(BIN)/triton-lora crds crds $(CHART)/files
	$(BIN)/python -m tests.docs.reference
	$(BIN)/python -m tests.charts.render

bench: setup ## Measure what docs/performance.md reports
	$(BIN)/python -m benchmarks.swaps
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.takeover
	$(BIN)/python -m benchmarks.refill
	$(BIN)/python -m benchmarks.scale --against cfdc27c
	$(BIN)/python -m benchmarks.runtime_adapters
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.rollout
	$(BIN)/python -m benchmarks.by_hand
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.merge
	$(BIN)/python -m benchmarks.patch
	$(BIN)/python -m benchmarks.export_memory

REGISTRY ?= localhost
VERSION := $(shell sed -n 's/^appVersion: //p' $(CHART)/Chart.yaml)

TRITON_RELEASES ?= 25.10
TRITON_LLM_RELEASES ?= 26.07

images: ## Build the images under REGISTRY, with a builder for each of TRITON_RELEASES and TRITON_LLM_RELEASES
	for target in operator builder; do \
	  docker build --target $$target -t $(REGISTRY)/triton-lora-$$target:$(VERSION) . || exit; \
	done
	for release in $(TRITON_RELEASES); do \
	  docker build --target tensorrt-builder \
	    --build-arg TENSORRT_IMAGE=nvcr.io/nvidia/tensorrt:$$release-py3 \
	    -t $(REGISTRY)/triton-lora-tensorrt-builder:$(VERSION)-$$release . || exit; \
	done
	for release in $(TRITON_LLM_RELEASES); do \
	  docker build --target tensorrt-llm-builder \
	    --build-arg TENSORRT_LLM_IMAGE=nvcr.io/nvidia/tritonserver:$$release-trtllm-python-py3 \
	    -t $(REGISTRY)/triton-lora-tensorrt-llm-builder:$(VERSION)-$$release . || exit; \
	done
