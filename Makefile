PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
JOBS ?= 2
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install native serve test test-fast test-slow lint

install: .venv/installed native

.venv/installed: pyproject.toml setup.py
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q uv; }
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e '.[dev]'
	touch $@

native:
	@mkdir -p vllm_cc/_native
	@for script in $(wildcard csrc/*/build.sh); do \
	  sh $$script $(CURDIR)/vllm_cc/_native || echo "$$script failed; serving does not need it"; \
	done

serve: .venv/installed
	@if ! nvidia-smi -L >/dev/null 2>&1 && ! ls /dev/nvidia[0-9]* >/dev/null 2>&1; then \
	  echo "No NVIDIA GPU here: serving on the CPU preview (VLLM_CC_CPU=1), which is slow. vLLM will warn of missing kernels."; \
	  export VLLM_CC_CPU=1 VLLM_CC_MODE=$${VLLM_CC_MODE:-on}; \
	fi; \
	VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
	exec $(BIN)/vllm serve $(MODEL) --cc-aware --host 127.0.0.1 --port $(PORT) $(ARGS)

test: install
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder -m "not slow" $(ARGS)

test-fast: install
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup -m "not slow and not heavy" $(ARGS)

test-slow: install
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.PHONY: fork fork-export fit

fork: .venv/installed
	$(BIN)/python -m patches.tool fork $(if $(FROM),--from "$(FROM)") $(if $(VLLM),--version "$(VLLM)")

fork-export: .venv/installed
	$(BIN)/python -m patches.tool export

fit: .venv/installed
	$(BIN)/python -m patches.tool fit $(if $(VLLM),"$(VLLM)")

.PHONY: docs

docs: .venv/installed
	$(BIN)/python -m benchmarks.update_docs
