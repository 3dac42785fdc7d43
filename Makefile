PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(CXX_SOURCES)

.PHONY: demo test lint format dev

demo: .venv/installed
	$(BIN)/rowmill run examples/reviews.jsonl -o out.jsonl --report report.json \
		--question "Is this review positive or negative?" --text-field review \
		--labels positive negative --examples examples/checked.csv \
		--model HuggingFaceTB/SmolLM2-135M-Instruct
	head -n 3 out.jsonl

# With PYTHONDONTWRITEBYTECODE set, each process that a test starts would compile the source again.
test: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

dev: .venv/installed-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# PyTorch goes first, so that no other package picks its version.
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
