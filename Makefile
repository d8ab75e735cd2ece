PYTHON ?= python3
BIN := .venv/bin
# An editable install follows Python edits, but must be redone after these change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find specdec/kernels/csrc -type f)
# The trained drafters fit only their own target, and `quick` fits any.
EXPERIMENT := $(if $(filter target=% target.path=% target.adapter=% drafter% +drafter%,$(ARGS)),quick,drafters)

.PHONY: run test test-avx512 lint setup

run: setup ## Compare plain and speculative decoding. Pass options as ARGS="name=value ..."
	$(BIN)/specdec run experiment=$(EXPERIMENT) $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

# Runs the AVX-512 kernels on an AVX2 CPU, in a build of their own. Needs SIMDe's headers.
test-avx512: setup
	rm -rf build/avx512
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --target build/avx512 \
		--config-settings=cmake.define.SPECDEC_EMULATE_AVX512=ON .
	$(BIN)/python tests/with_build.py build/avx512 tests/kernels tests/target tests/engine -k avx512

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
