PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests' tensors are small, so processes use the cores better than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: install demo lint test test-quick test-slow

install: $(VENV)/.installed

# Another build of the pinned torch, such as cu126 or cpu. Later calls keep it without being told.
ifdef TORCH_BUILD
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH_BUILD)
$(VENV)/.installed: $(VENV)/.torch-$(TORCH_BUILD)

# The builds' CUDA libraries share their files, so the old ones go first.
$(VENV)/.torch-$(TORCH_BUILD): requirements.txt
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.installed $(VENV)/.torch-*
	$(BIN)/python -m pip freeze | grep -oE '^(torch|torchvision|triton|nvidia-[^ =]+|cuda-[^ =]+)[ =]' \
		| tr -d ' =' | xargs -r $(BIN)/python -m pip uninstall -y
	$(BIN)/python -m pip install --index-url $(TORCH_INDEX) $$(grep -E '^torch(vision)?==' requirements.txt)
	touch $@
endif

# mmengine and mmcv-lite pull in opencv-python, which needs libGL. It shares its files with the
# headless build, so that one goes in again once the other is out.
$(VENV)/.installed: requirements.txt pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements.txt -e .
	$(BIN)/python -m pip uninstall -y opencv-python
	$(BIN)/python -m pip install --force-reinstall --no-deps -c requirements.txt opencv-python-headless
	$(BIN)/mmscformer env --enable-ops
	touch $@

$(VENV)/examples: requirements-examples.txt | install
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --prefix $@.partial --no-warn-script-location -c requirements.txt -r $<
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
