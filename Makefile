# PYTHON=python3.12 chooses the Python. CUDA=13 (or 12) installs MLX for that, in place of the CPU.
BIN := .venv/bin
# An editable install follows Python edits, but must be redone after these change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find specdec/kernels/csrc -type f)
# The trained drafters fit only their own target, and `quick` fits any.
EXPERIMENT := $(if $(filter target=% target.path=% target.adapter=% drafter% +drafter% also.ngram%,$(ARGS)),quick,drafters)

.PHONY: run test test-avx512 test-neon test-address test-thread lint docs paper experiments bench setup always

run: setup ## Compare plain and speculative decoding. Pass options as ARGS="name=value ..."
	$(BIN)/specdec run experiment=$(EXPERIMENT) $(ARGS)

test: setup ## On up to four cores. ARGS="-n 0" keeps it in one process, for a debugger
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# $(call rebuild,NAME,OPTION) builds the extension again in build/NAME, with a CMake option.
rebuild = rm -rf build/$(1) && $(BIN)/python -m pip install --quiet --no-deps --no-build-isolation \
	--target build/$(1) --config-settings=cmake.define.$(2) .
KERNEL_TESTS := tests/kernels tests/weights/test_formats.py tests/calibration/test_search.py \
	tests/target/test_forward.py

# Runs the AVX-512 kernels on an AVX2 CPU. Needs SIMDe's headers.
test-avx512: setup
	$(call rebuild,avx512,SPECDEC_EMULATE_AVX512=ON)
	$(BIN)/python tests/support/with_build.py build/avx512 avx512 $(KERNEL_TESTS) tests/target tests/engine \
		-k avx512 -m "not transformers and not download"

# Runs the NEON kernels on any CPU. Needs qemu-user and g++-aarch64-linux-gnu.
test-neon:
	mkdir -p build
	aarch64-linux-gnu-g++ -std=c++20 -O2 -static -ffp-contract=off -march=armv8.2-a+dotprod \
		-DCHECKED=neon_isa tests/native/check_kernels.cpp specdec/kernels/csrc/isa/neon.cpp -o build/neon
	qemu-aarch64 build/neon

# Runs the kernels' tests under a sanitizer. Python and MLX are not built with one.
test-address test-thread: test-%: setup
	$(call rebuild,$*,SPECDEC_SANITIZE=$*)
	LD_PRELOAD="$$(c++ -print-file-name=lib$(if $(filter address,$*),a,t)san.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=suppressions=tests/native/tsan.txt \
		$(BIN)/python tests/support/with_build.py build/$* portable $(KERNEL_TESTS) --capture=sys \
		-k "not (stock or affinity or extension or idle)" $(ARGS)

paper: setup ## Build experiments/paper.pdf and paper.md from the records. Needs pandoc and pdflatex
	$(BIN)/python -m experiments.paper.build

needs_data = $(if $(DATA),,$(error Give DATA=FOLDER, the public data that experiments/README.md lists))

experiments: setup ## Measure again: all of them, or those in ARGS
	$(needs_data)$(BIN)/python -m experiments.paper.measure "$(DATA)" $(ARGS)
	$(BIN)/python -m experiments.paper.build

# KERNELS=avx2 holds both specdec and llama.cpp to AVX2.
KERNELS ?= auto
LLAMA_CPP ?= build/llama.cpp-$(KERNELS)
AVX2_ONLY := -DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON
# IK_LLAMA_CPP=FOLDER adds ik_llama.cpp, from a checkout that you have built.
bench: setup ## Compare with llama.cpp, OpenVINO, mlx-lm and transformers
	$(needs_data)$(BIN)/python -m pip install --quiet --editable ".[peers]"
	PATH="$(CURDIR)/$(BIN):$$PATH" experiments/peers/build_llama_cpp.sh $(BIN)/python \
		"$(LLAMA_CPP)" $(if $(filter avx2,$(KERNELS)),$(AVX2_ONLY))
	experiments/peers/install_openvino.sh $(BIN)/python build/openvino
	$(BIN)/python -m experiments.peers.bench "$(DATA)" --kernels $(KERNELS) \
		--llama-cpp "$(LLAMA_CPP)" --output outputs/peers-$(KERNELS).json \
		$(if $(IK_LLAMA_CPP),--ik-llama-cpp "$(IK_LLAMA_CPP)") $(ARGS)

docs: setup ## Build the manual as a site, which starts at build/site/docs/index.html
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/pyvenv.cfg: always
	@sh scripts/make_venv.sh "$(PYTHON)"

# Every backend of MLX writes the same library, so only one may be installed.
.venv/installed: .venv/pyvenv.cfg $(BUILD_INPUTS) $(if $(CUDA),always)
	@echo "Installing specdec into .venv. On Linux this compiles the kernels, in about a minute."
ifeq ($(or $(CUDA),$(wildcard .venv/cuda)),)
	$(BIN)/python -m pip install --quiet --editable ".[dev,serve]"
else
	$(if $(CUDA),echo $(CUDA) > .venv/cuda)
	$(BIN)/python -m pip install --quiet --editable ".[dev,serve]" --config-settings=wheel.cmake=false
	$(BIN)/python -m pip uninstall --quiet --yes mlx-cpu mlx-cuda-12 mlx-cuda-13
	$(BIN)/python -m pip install --quiet "mlx[cuda$$(cat .venv/cuda)]"
	@# MLX compiles its quantised products with a header that its wheel for CUDA 13 does not bring.
	[ "$$(cat .venv/cuda)" != 13 ] || $(BIN)/python -m pip install --quiet "nvidia-cuda-crt==13.*"
endif
	touch $@
