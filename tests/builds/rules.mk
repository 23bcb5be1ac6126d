# `make test-builds` and `make wheel`. docs/building.md says what each part checks and needs.
BUILDS ?= build/environments
NEWEST_PYTHON ?= 3.15

AT := $(abspath $(BUILDS))
TESTS := $(CURDIR)/tests
TOOLS := $(AT)/tools/bin
UV := UV_CACHE_DIR=$(AT)/uv-cache $(TOOLS)/uv
CONDA := micromamba create -y -q --override-channels -c conda-forge
SDIST := $(AT)/sdist/gradnorm-*.tar.gz
OLDEST := $(AT)/torch-oldest/bin/python
NEWEST := $(AT)/torch-newest/bin/python
ARM := $(AT)/arm/bin/emulated-python
TEST_PACKAGES := hypothesis numpy pybind11 pytest pytest-timeout pytest-xdist setuptools
DEBIAN_PACKAGES := clang-14 clang-16 g++-aarch64-linux-gnu qemu-user
unexport PYTHONDONTWRITEBYTECODE  # or every process would compile torch afresh

KERNEL_TESTS := $(addprefix $(TESTS)/stages/test_,measure.py apply.py fingerprint.py statistics.py update.py)
CORE_TESTS := $(addprefix $(TESTS)/,stages dropin clipper policies checks distributed reader \
	backends/test_interpreter.py master/test_master.py master/test_master_ddp.py \
	integrations/test_install.py integrations/test_fsdp1.py optim/test_adamw.py \
	optim/test_adamw_dtensor.py diagnose/test_diagnosis.py diagnose/test_explain.py \
	diagnose/test_locate.py guard/test_guard_steps.py guard/test_guard_ranks.py \
	guard/test_guard_adamw.py guard/test_absent_ranks.py)
# One instruction set, and none of the long tests about arithmetic alone.
CORE_SELECTION := not (avx or unforeseeable or beyond_32_bits)

# $(call install,PYTHON,PIP OPTIONS) builds the sdist as a user would, into a folder for this part.
SITE = $(AT)/site/$(@:test-builds-%=%)
install = $(1) -m pip install -q --no-deps --no-cache-dir --root-user-action=ignore \
	--upgrade --target $(SITE) $(2) $(SDIST)
# $(call in_site,PYTHON) runs there, so that nothing is imported from the checkout.
in_site = cd $(SITE) && PYTHONPATH=$(SITE) OMP_NUM_THREADS=1 $(1)
PYTEST := -m pytest -q -p no:cacheprovider --tb=short -m 'not (gpu or build or nvcc)'

NVCC_PARTS := test-builds-nvcc-12.1 test-builds-nvcc-12.9
CLANG_PARTS := test-builds-clang-14 test-builds-clang-16
TORCH_PARTS := test-builds-torch-oldest test-builds-torch-newest
PARTS := test-builds-binaries $(TORCH_PARTS) test-builds-arm $(NVCC_PARTS) $(CLANG_PARTS)

.PHONY: test-builds $(PARTS) wheel sdist debian-packages torch-oldest torch-newest torch-arm

test-builds: $(PARTS)

test-builds-binaries: $(VENV)/tools $(VENV)/built
	$(IN_VENV) OMP_NUM_THREADS=1 pytest -q -m 'slow and build'

$(TORCH_PARTS): test-builds-%: % sdist
	GRADNORM_BUILD_CUDA=0 $(call install,$(AT)/$*/bin/python)
	$(call in_site,GRADNORM_READER=linked $(AT)/$*/bin/python) $(PYTEST) $(CORE_TESTS) \
		-k '$(CORE_SELECTION)' --skip-missing 'accelerate lightning transformers'

# 12.1 builds for the oldest GPU, and 12.9 for the newest.
test-builds-nvcc-12.1: ARCHITECTURE := 7.5
test-builds-nvcc-12.9: ARCHITECTURE := 12.0
$(NVCC_PARTS): test-builds-%: $(AT)/%/bin/nvcc torch-oldest sdist
	CUDACXX=$< TORCH_CUDA_ARCH_LIST=$(ARCHITECTURE) $(call install,$(OLDEST))
	$(call in_site,$(OLDEST)) -c 'import gradnorm._cuda'

# Debian cannot install the OpenMP libraries of two clangs at once, so both use conda-forge's.
$(CLANG_PARTS): test-builds-clang-%: debian-packages $(AT)/libomp/lib/libomp.so torch-oldest sdist
	CXX=clang++-$* CPATH=$(AT)/libomp/include LIBRARY_PATH=$(AT)/libomp/lib \
		LDFLAGS=-Wl,-rpath,$(AT)/libomp/lib GRADNORM_BUILD_CUDA=0 $(call install,$(OLDEST))
	$(call in_site,$(OLDEST)) $(PYTEST) $(KERNEL_TESTS) -k 'avx or portable'

test-builds-arm: torch-arm torch-oldest sdist
	$(OLDEST) $(PYTEST) --noconftest $(TESTS)/builds/arm/check_vectors.py
	PATH="$(TOOLS):$$PATH" CMAKE_TOOLCHAIN_FILE=$(TESTS)/builds/arm/toolchain.cmake \
		Python_ROOT_DIR=$(AT)/arm GRADNORM_BUILD_CUDA=0 \
		$(call install,$(ARM),--no-build-isolation --no-compile)
	$(call in_site,$(ARM)) $(PYTEST) $(KERNEL_TESTS) -k portable

# torch brings libgomp, and a second copy would start a second pool of threads.
wheel: sdist
	rm -rf $(AT)/wheel dist/*.whl
	$(TOOLS)/pip wheel -q --no-deps --no-cache-dir --wheel-dir $(AT)/wheel/built $(SDIST)
	PATH="$(TOOLS):$$PATH" auditwheel repair --exclude libgomp.so.1 -w dist $(AT)/wheel/built/*.whl
	$(UV) venv -q --python $(TOOLS)/python $(AT)/wheel/venv
	$(UV) pip install -q --python $(AT)/wheel/venv dist/*.whl $(TEST_PACKAGES)
	cd $(AT)/wheel && PATH=$(AT)/wheel/venv/bin python $(PYTEST) \
		$(TESTS)/builds/check_wheel.py $(KERNEL_TESTS) -k 'check_wheel or avx or portable'

sdist: $(TOOLS)/uv
	rm -rf $(AT)/sdist gradnorm.egg-info/SOURCES.txt
	$(UV) build -q --python $(TOOLS)/python --sdist --out-dir $(AT)/sdist

# The environments. They are kept between runs, and torch is brought up to date on each.
$(TOOLS)/uv:
	$(PYTHON) -m venv $(AT)/tools
	$(TOOLS)/pip install -q auditwheel cmake ninja patchelf uv

torch-oldest: $(TOOLS)/uv | $(OLDEST)
	$(UV) pip install -q --python $(OLDEST) 'torch==2.11.*' $(TEST_PACKAGES)

torch-newest: $(TOOLS)/uv | $(NEWEST)
	$(UV) pip install -q --python $(NEWEST) --upgrade-package torch torch $(TEST_PACKAGES)

torch-arm: $(TOOLS)/uv debian-packages | $(ARM)
	$(UV) pip install -q --python $(ARM) --upgrade-package torch torch $(TEST_PACKAGES)

$(OLDEST):
	$(CONDA) -p $(AT)/torch-oldest python=3.10 pip

$(NEWEST):
	$(CONDA) -p $(AT)/torch-newest python=$(NEWEST_PYTHON) pip

$(ARM):
	$(CONDA) -p $(AT)/arm --platform linux-aarch64 --no-pyc python=3.12 pip
	$(TESTS)/builds/arm/make_root.sh $(AT)/arm/root
	cp $(TESTS)/builds/arm/emulated-python $@

$(AT)/nvcc-%/bin/nvcc:
	$(CONDA) -p $(AT)/nvcc-$* cuda-version=$* cuda-nvcc-impl cuda-cudart-static

$(AT)/libomp/lib/libomp.so:
	$(CONDA) -p $(AT)/libomp llvm-openmp

debian-packages:
	dpkg -s $(DEBIAN_PACKAGES) >/dev/null || \
		{ $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(DEBIAN_PACKAGES); }
