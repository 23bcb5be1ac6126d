PYTHON ?= python3
OUT ?= results/gpu-check
VENV := .venv
NATIVE = $(shell find csrc gradnorm tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SOURCES := pyproject.toml setup.py $(shell find csrc -type f) $(wildcard gradnorm/reader/*.h gradnorm/reader/*.cpp)
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK := 1

# The tests build the CUDA kernels for one architecture: this machine's, or else the H100's.
TEST_ARCHITECTURE ?= $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]'),9.0)
PYTEST_IN_PARALLEL := -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
# Where the simulator cannot run, the tests marked `gpu` use a real GPU, or skip and say why.
ON_GPU = $(shell $(VENV)/bin/python tests/gpusim/requirements.py && echo tests/gpusim/run || echo python)

.PHONY: demo quick test test-cpu test-gpu gpusim test-slow test-page faults lint gpu-check

demo: $(VENV)/built-for-all-gpus
	$(VENV)/bin/gradnorm
	@printf '\nA script that meets one damaged sample:\n'
	$(VENV)/bin/python examples/plain_script.py
	@printf '\nThe same script under the guard:\n'
	$(VENV)/bin/gradnorm run --guard --dir results/demo examples/plain_script.py

quick: $(VENV)/tools $(VENV)/built
	$(IN_VENV) OMP_NUM_THREADS=1 python $(PYTEST_IN_PARALLEL) --quick \
		--ignore tests/clipper/test_interrupts.py --ignore tests/diagnose/test_injected_faults.py \
		$(addprefix tests/,checks clipper diagnose dropin/test_functional.py master optim policies reader stages)

test: lint test-cpu test-gpu

test-cpu: $(VENV)/deepspeed $(VENV)/built
	$(IN_VENV) OMP_NUM_THREADS=1 python $(PYTEST_IN_PARALLEL) -m 'not (gpu or slow or trainers)'

test-gpu: $(VENV)/deepspeed $(VENV)/built
	$(IN_VENV) $(ON_GPU) $(PYTEST_IN_PARALLEL) -rfEs -m 'gpu and not (slow or trainers)'

gpusim: $(VENV)/tools $(VENV)/built
	tests/gpusim/run -c 'import torch; print(torch.cuda.get_device_name())'

test-slow: $(VENV)/tools $(VENV)/built
	$(IN_VENV) OMP_NUM_THREADS=1 python -m pytest -q -m 'slow and not (build or gpu)'
	$(IN_VENV) $(ON_GPU) -m pytest -q -m 'slow and gpu' || [ $$? = 5 ]  # 5 means that there are none

# Opens the page of `gradnorm report` in Debian's Chromium, which it installs if need be (as root).
test-page: $(VENV)/tools $(VENV)/built
	command -v chromedriver || (apt-get update && apt-get install -y chromium chromium-driver)
	$(IN_VENV) pip install -q selenium
	$(IN_VENV) pytest -q tests/cli/in_browser.py

# How often the diagnosis is right. It downloads a model of 90 MB.
faults: $(VENV)/tools $(VENV)/built
	$(IN_VENV) pip install -q scikit-learn trl peft
	$(IN_VENV) OMP_NUM_THREADS=1 python -m bench.faults

lint: $(VENV)/tools $(VENV)/built
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

# Offline: it uses the torch, CMake, ninja, pybind11 and pytest that PYTHON already has.
gpu-check:
	PYTHON=$(PYTHON) tests/gpu_check.sh $(OUT) $(STEPS)

include tests/builds/rules.mk tests/integrations/rules.mk

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# An install builds the linked reader only if torch is there first. Without NumPy, torch prints a
# warning when it is imported.
$(VENV)/torch: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q torch numpy
	touch $@

$(VENV)/built-for-all-gpus: $(SOURCES) | $(VENV)/torch
	$(VENV)/bin/pip install -q -e .
	touch $@ $(VENV)/built

$(VENV)/built: $(SOURCES) | $(VENV)/torch
	rm -f $(VENV)/built-for-all-gpus
	TORCH_CUDA_ARCH_LIST=$(TEST_ARCHITECTURE) $(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/tools: pyproject.toml | $(VENV)/torch
	rm -f $(VENV)/built-for-all-gpus
	TORCH_CUDA_ARCH_LIST=$(TEST_ARCHITECTURE) $(VENV)/bin/pip install -q -e '.[test]'
	touch $@ $(VENV)/built

# It comes as source. Its setup looks for torch, and with DS_BUILD_OPS=0 compiles nothing.
$(VENV)/deepspeed: $(VENV)/tools
	$(VENV)/bin/pip install -q 'setuptools>=70.1'
	$(IN_VENV) DS_BUILD_OPS=0 pip install -q --no-build-isolation deepspeed==0.20.3
	touch $@
