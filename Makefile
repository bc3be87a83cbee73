# The first target that you run makes .venv, installs what is needed and builds the kernels.
# To work in an environment of your own: make test VENV=/path/to/it
VENV ?= .venv
PYTHON = $(VENV)/bin/python
# The oldest torch that is supported, with its Triton.
OLD_TORCH = build/torch-2.11
# The tests of the C++ kernels, which each instruction set and the sanitizers repeat.
KERNEL_TESTS = tests/ops tests/structures tests/data/test_coco_json.py tests/data/test_cropping.py \
	tests/engine/test_network_input.py tests/engine/test_optimizer.py tests/models/test_cpu_training.py \
	tests/models/test_folding.py tests/models/test_losses_cpu.py tests/models/test_detail_map.py \
	tests/engine/test_coco_eval.py

.PHONY: demo test test-deep bench gpu-check sanitize lint build

demo: build
	$(PYTHON) -m cpseg_fast demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: lint
	$(PYTHON) -m pytest -n auto --dist loadgroup

test-deep: build sanitize $(OLD_TORCH)
	$(PYTHON) -m pytest -m deep
	PYTHONPATH=$(OLD_TORCH) $(PYTHON) -m pytest -n auto -k "not triton" tests/ops tests/structures tests/test_eager.py
	PYTHONPATH=$(OLD_TORCH) $(PYTHON) -m pytest -n auto -m "deep or not deep" -k triton tests/gpu tests/ops
	ATEN_CPU_CAPABILITY=avx2 $(PYTHON) -m pytest $(KERNEL_TESTS) -k "not triton and not cuda"
	ATEN_CPU_CAPABILITY=default $(PYTHON) -m pytest $(KERNEL_TESTS) -k "not triton and not cuda"

# The C++ kernels, the bindings and the emulated CUDA kernels, under AddressSanitizer and UBSan.
# The sanitizer does not see AVX-512's masked loads, so the portable build runs too.
SANITIZED = $(PYTHON) -m tests.gpu.sandbox -n auto $(KERNEL_TESTS) tests/compat
sanitize: build
	$(SANITIZED) tests/gpu/test_cuda_kernels.py -k "not triton"
	ATEN_CPU_CAPABILITY=default $(SANITIZED) -k "not triton and not cuda"

# Installs nothing: it uses .venv if there is one, and else the python3 on PATH.
gpu-check:
	$(or $(wildcard $(PYTHON)),python3) -m tests.gpu.check $(ARGS)

bench: build
	$(PYTHON) -m pytest $(if $(filter benchmarks/test_%,$(ARGS)),,benchmarks) --benchmark-quiet $(ARGS)

lint: build
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

build: $(VENV)/.installed
	$(PYTHON) setup.py --quiet build_ext --inplace

# The build tools go in first, so that the install and later builds share their object files.
# StarDist is built from source, against NumPy.
# Ultralytics requires opencv-python, which needs libGL. The headless build is installed last, over its files.
$(VENV)/.installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet "setuptools>=84" "pybind11>=3.1" ninja numpy
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable ".[dev]"
	$(PYTHON) -m pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@

$(OLD_TORCH): | $(VENV)/.installed
	$(PYTHON) -m pip install --quiet --target $@ "torch==2.11.*"
	$(PYTHON) -m pip install --quiet --target $@ --no-deps "torchvision==0.26.*"
