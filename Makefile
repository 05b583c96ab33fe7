PYTHON ?= python3
TORCH ?= torch==2.13.0
BACKEND ?= gloo
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: demo test test-full test-gpu lint bench soak

demo: .venv/.base
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-full: test
	$(BIN)/python -m pytest -rs -m slow $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/python -m pytest -rs -k nccl $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks --backend $(BACKEND) --device $(DEVICE) $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.support.soak $(ARGS)

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
