PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TE := $(VENV)/transformer-engine
TORCH_NPU := $(VENV)/torch-npu

.PHONY: setup demo test test-gpu lint test-install simulate stress sanitize compat sweep

setup: $(READY) $(TE) $(TORCH_NPU)

$(READY): pyproject.toml setup.py $(wildcard kernels/compute/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Transformer Engine's Python classes, for its tests alone: this folder is not on the import path.
$(TE): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ transformer-engine==2.21.0

# Only the wheel, whose schemas and docs the tests read. Installed without CANN, it breaks torch.
$(TORCH_NPU): | $(READY)
	$(BIN)/pip download --quiet --no-deps --platform manylinux_2_28_x86_64 --python-version 3.11 \
		--dest $@.part torch-npu==2.13.0
	mv $@.part $@

# In a folder that only its own tests see, since torch and Megatron import it wherever they find it.
$(VENV)/triton/.ready: | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) '$(TRITON); sys_platform == "linux"'
	mkdir -p $(@D) && touch $@

demo: $(READY)
	$(BIN)/tp-layers train gpt-tiny --tp 2 --use-coc --steps 600

# Two files at a time, since ranks spend much of a test waiting for each other.
test: $(READY) $(TE) $(TORCH_NPU) $(VENV)/triton/.ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# On one GPU or more. It installs nothing, and uses the torch, Triton and pytest that $(PYTHON) has.
# STEPS names some of the steps, and may hold the options of tests/gpu/run.py.
test-gpu:
	PYTHONPATH=.:tests/support$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) tests/gpu/run.py $(STEPS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install:
	scripts/plain_install.sh $(PYTHON) '$(TORCH)'

# Predicted GPU times against stock Megatron's, and a race check. It needs no GPU.
simulate: $(READY)
	CUDA_VISIBLE_DEVICES= PYTHONPATH=tests/support $(BIN)/python -P -m simulator

# `parallelize` on each of transformers' causal language models, or on TYPES.
sweep: $(READY)
	PYTHONPATH=tests/support $(BIN)/python -P -m architectures $(TYPES)

# The soak at 100,000 calls, 100 kills of a training run, and the slow variants of other tests.
stress: $(READY) $(VENV)/triton/.ready
	$(BIN)/pytest --stress -k 'stress or soak or kills or leak or triton or compile or verify'

sanitize: $(READY)
	scripts/sanitize.sh $(BIN)/python

# Patched against stock on the oldest and the newest megatron-core. The newest needs Python 3.12.
OLDEST_PYTHON ?= $(PYTHON)
NEWEST_PYTHON ?= python3.12
compat:
	scripts/compat.sh $(OLDEST_PYTHON) 'megatron-core==0.12.*' '$(TORCH)'
	scripts/compat.sh $(NEWEST_PYTHON) megatron-core '$(TORCH)'
