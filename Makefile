PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 4
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs model serve test-valkey test-cluster mutations bench soak \
	bench-service bench-job-queues

demo: $(VENV)/.has-progress,sqlite
	$(BIN)/python examples/demo.py
	@echo
	$(BIN)/python examples/demo_crash.py

# The tests start hundreds of processes, which should neither compile the package nor start threads.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q
IN_PARALLEL := --numprocesses $(WORKERS) --dist worksteal

test: $(VENV)/.has-test
	$(PYTEST) $(IN_PARALLEL) -m "not slow" $(ARGS)

test-all: $(VENV)/.has-test
	$(PYTEST) $(IN_PARALLEL) $(ARGS)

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
	AIOFLOW_REQUIRE_ALL=1 AIOFLOW_TEST_SERVER=$(VALKEY) $(PYTEST) $(IN_PARALLEL) tests/on_redis tests/contract

test-cluster: $(VENV)/.has-test
	AIOFLOW_REQUIRE_ALL=1 AIOFLOW_TEST_CLUSTER=1 $(PYTEST) $(IN_PARALLEL) tests/on_redis tests/contract

mutations: $(VENV)/.has-test
	$(BIN)/python tests/mutations.py $(ARGS)

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m benchmarks soak soak_jobs soak_rounds

bench-service: $(VENV)/.has-test model
	$(BIN)/python -m benchmarks service

# arq needs an older redis-py than the tests do, so this has an environment of its own.
bench-job-queues:
	$(MAKE) VENV=$(VENV)/job-queues $(VENV)/job-queues/.has-bench-job-queues
	$(VENV)/job-queues/bin/python -m benchmarks job_queues $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
