PYTHON ?= python3
BIN := .venv/bin
# An editable install follows Python edits, but must be redone after these change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find specdec/kernels/csrc -type f)

.PHONY: run test lint setup

run: setup ## Compare plain and speculative decoding. Pass options as ARGS="name=value ..."
	$(BIN)/specdec run experiment=quick $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing specdec into .venv. On Linux this compiles the kernels, in about a minute."
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
