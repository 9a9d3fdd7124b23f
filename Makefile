PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 3
BIN := $(VENV)/bin

.PHONY: demo test lint docs model serve test-valkey test-cluster mutations bench soak bench-service \
	bench-job-queues

demo: $(VENV)/.has-progress
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/python docs/assemble.py
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

model: $(VENV)/.has-service
	$(BIN)/hf download Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model.onnx
	$(BIN)/hf download distilbert/distilgpt2 tokenizer.json model.safetensors

serve: $(VENV)/.has-service
	$(BIN)/python examples/embedding_service.py $(ARGS)

VALKEY ?= valkey-server
test-valkey: $(VENV)/.has-test
	AIOFLOW_REQUIRE_ALL=1 AIOFLOW_TEST_SERVER=$(VALKEY) $(BIN)/pytest -q tests/on_redis

test-cluster: $(VENV)/.has-test
	AIOFLOW_REQUIRE_ALL=1 AIOFLOW_TEST_CLUSTER=1 $(BIN)/pytest -q tests/on_redis

mutations: $(VENV)/.has-test
	$(BIN)/python tests/mutations.py $(ARGS)

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-base
	$(BIN)/python -m benchmarks soak

bench-service: $(VENV)/.has-test model
	$(BIN)/python -m benchmarks service

# arq needs an older redis-py than the tests do, so this has an environment of its own.
bench-job-queues:
	$(MAKE) VENV=$(VENV)/job-queues $(VENV)/job-queues/.has-bench-job-queues
	$(VENV)/job-queues/bin/python -m benchmarks job_queues $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(if $(filter base,$*),.,.[$*])"
	touch $@
