PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
# The tests' tensors are small, so processes use the cores better than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: check-venv install demo lint test test-quick test-slow

install: $(VENV)/.installed

# An existing environment is kept, with whatever else the user put there.
check-venv:
	@test -e $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))))' \
		|| { echo "$(VENV) needs Python $(PYTHON_VERSION). Move or delete it, and run make again."; exit 1; }

# Another build of torch, such as cu126 or cpu. Later calls keep it without being told.
TORCH_BUILD ?= $(patsubst $(VENV)/.torch-%,%,$(wildcard $(VENV)/.torch-*))
ifeq ($(TORCH_BUILD),cu126)
# PyTorch 2.14 is the last release with a CUDA 12 build.
PINS = sed -e 's/^torch==.*/torch==2.14.1/' -e 's/^torchvision==.*/torchvision==0.29.1/' requirements.txt
else
PINS = cat requirements.txt
endif

ifneq ($(TORCH_BUILD),)
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH_BUILD)
$(VENV)/.installed: $(VENV)/.torch-$(TORCH_BUILD)

# The builds' CUDA libraries share their files, so the old ones go first.
$(VENV)/.torch-$(TORCH_BUILD): requirements.txt | check-venv
	rm -f $(VENV)/.installed $(VENV)/.torch-*
	$(BIN)/python -m pip freeze | grep -oE '^(torch|torchvision|triton|nvidia-[^ =]+|cuda-[^ =]+)[ =]' \
		| tr -d ' =' | xargs -r $(BIN)/python -m pip uninstall -y
	$(BIN)/python -m pip install --index-url $(TORCH_INDEX) $$($(PINS) | grep -E '^torch(vision)?==')
	touch $@
endif

# mmengine and mmcv-lite pull in opencv-python, which needs libGL. It shares its files with the
# headless build, so that one goes in again once the other is out.
$(VENV)/.installed: requirements.txt pyproject.toml setup.py | check-venv
	$(PINS) > $(VENV)/pins.txt
	$(BIN)/python -m pip install -r $(VENV)/pins.txt -e .
	$(BIN)/python -m pip uninstall -y opencv-python
	$(BIN)/python -m pip install --force-reinstall --no-deps -c $(VENV)/pins.txt opencv-python-headless
	$(BIN)/mmscformer env --enable-ops
	touch $@

$(VENV)/examples: requirements-examples.txt | install
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --prefix $@.partial --no-warn-script-location -c $(VENV)/pins.txt -r $<
	mv $@.partial $@

demo: install
	$(BIN)/mmscformer demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint $(VENV)/examples
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not slow and not process'

test-slow: install
	$(BIN)/python -m pytest -m slow -s
