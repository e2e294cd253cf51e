PYTHON ?= python3
BIN := .venv/bin
ON_NULL_GPU := $(BIN)/python tests/null_gpu/build.py --if-possible $(BIN)/python

.PHONY: run check test test-null-gpu test-zoo lint schema

run: .venv/can-run
	-$(BIN)/python install.py resnet50
	$(BIN)/python run.py resnet50

# Before each commit.
check: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --quiet -m 'not slow'

# One thread each, or the two processes' threads would spin against each other. Hundreds of processes import
# benchsuite, so it is compiled first, even where PYTHONDONTWRITEBYTECODE is set.
test: .venv/ready
	$(BIN)/python -m compileall -q benchsuite models
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --ignore tests/gpu
	$(MAKE) test-null-gpu

test-null-gpu: .venv/ready
	OMP_NUM_THREADS=1 $(ON_NULL_GPU) -m pytest tests/gpu --numprocesses 2

test-zoo: .venv/ready
	$(BIN)/python -m pytest tests/zoo --whole-zoo
	$(ON_NULL_GPU) -m pytest tests/gpu/test_cuda_zoo.py --whole-zoo

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/can-run: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Also the tools for development, and every optional extra.
.venv/ready: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

schema: .venv/ready
	$(BIN)/python -c 'import json; from benchsuite.results.store import json_schema; print(json.dumps(json_schema(), indent=1))' > docs/result.schema.json
