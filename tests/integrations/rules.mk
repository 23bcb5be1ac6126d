# The trainers that are too large for `make test`.
.PHONY: test-trainers test-large-trainers test-trainers-on-gpusim test-old-trainers test-programs
.PHONY: test-megatron

TRAINER_TESTS := $(IN_VENV) OMP_NUM_THREADS=1 python -m pytest -q -rs -m ''
# Trainers pin or build much that their clipping does not need, so they come without it.
INSTALL_INTO := $(IN_VENV) DS_BUILD_OPS=0 pip install -q --upgrade --no-deps --no-build-isolation --target
OLD_DEEPSPEEDS := 0.16.9 0.18.9 0.19.9

test-trainers: test-large-trainers test-trainers-on-gpusim test-old-trainers test-programs

# Whole programs under `gradnorm run --guard`. Each gets an environment on top of the project's.
PROGRAM_trl := trl==1.21.0
PROGRAM_ultralytics := ultralytics==8.4.190
PROGRAM_ms-swift := ms-swift==4.6.0
PROGRAM_ray := ray==2.61.0
test-programs: $(foreach each,trl ultralytics ms-swift ray,build/programs/$(each)/installed) $(VENV)/built
	$(TRAINER_TESTS) tests/guard/test_real_programs.py

PRINT_SITE := -c 'import site; print(site.getsitepackages()[0])'
build/programs/%/installed: $(VENV)/tools
	$(VENV)/bin/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(VENV)/bin/python $(PRINT_SITE))')" \
		> "$$($(@D)/bin/python $(PRINT_SITE))/project.pth"
	$(@D)/bin/pip install -q $(PROGRAM_$*) "torch==$$($(VENV)/bin/pip show torch | sed -n 's/^Version: //p')"
	touch $@

test-large-trainers: build/trainers/installed $(VENV)/deepspeed $(VENV)/built
	PYTHONPATH="$(CURDIR)/build/trainers:$$PYTHONPATH" $(TRAINER_TESTS) -m 'not gpu' \
		tests/integrations tests/guard/test_guard_trainers.py

# Their CUDA code, on the simulated GPU. With a real one, run the same pytest command without it.
test-trainers-on-gpusim: build/trainers/installed $(VENV)/deepspeed $(VENV)/built
	$(IN_VENV) PYTHONPATH="$(CURDIR)/build/trainers:$$PYTHONPATH" \
		tests/gpusim/run -m pytest -q -rs -m gpu tests/integrations

build/trainers/installed: tests/integrations/trainers.txt $(VENV)/tools
	$(INSTALL_INTO) build/trainers -r $<
	touch $@

test-old-trainers: $(OLD_DEEPSPEEDS:%=test-deepspeed-%) $(VENV)/tools $(VENV)/built
	$(INSTALL_INTO) build/transformers-4.57.6 transformers==4.57.6 \
		'huggingface-hub<1' 'tokenizers>=0.22,<=0.23.0'
	$(IN_VENV) pip install -q --upgrade --target build/transformers-4.57.6 requests
	PYTHONPATH="$(CURDIR)/build/transformers-4.57.6" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(TRAINER_TESTS) -p pytest_timeout tests/integrations/test_transformers_versions.py

test-deepspeed-%: $(VENV)/deepspeed $(VENV)/built
	$(INSTALL_INTO) build/deepspeed-$* deepspeed==$*
	PYTHONPATH="$(CURDIR)/build/deepspeed-$*" \
		$(TRAINER_TESTS) tests/integrations/test_deepspeed_versions.py

# Megatron Core has needed Python 3.12 since 0.17.
MEGATRON := $(AT)/megatron/bin/python
test-megatron: sdist | $(MEGATRON)
	$(UV) pip install -q --python $(MEGATRON) megatron-core==0.21.0 torch $(TEST_PACKAGES)
	GRADNORM_BUILD_CUDA=0 $(call install,$(MEGATRON))
	$(call in_site,$(MEGATRON)) $(PYTEST) $(TESTS)/integrations/test_megatron.py

$(MEGATRON):
	$(CONDA) -p $(AT)/megatron python=3.12 pip
