# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch with torchvision takes over 5 GB, so the heavy tests have an environment of their own.
FULL := .venv-full
# The demo takes the best device, so where there is a GPU it needs CUDA's packages.
CUDA := $(if $(shell command -v nvidia-smi),$(shell echo ,cuda))

# Installing builds the compiled core, so it is done again when that is stale or missing.
CORE := $(wildcard chankit/_core/*.pyx chankit/_core/parts/*.*)
SUFFIX := import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))
built = $(wildcard chankit/_core/compiled$(shell test -x $1/bin/python && $1/bin/python -c '$(SUFFIX)'))
inputs = setup.cfg setup.py $(CORE) $(if $(call built,$1),,unbuilt)

.PHONY: demo test lint docs bench soak sanitize test-full test-heavy test-install test-matrix unbuilt

# Folder names are text: make must not expand a `$` in them.
override PHOTOS := $(value PHOTOS)
override RESULTS := $(value RESULTS)
export PHOTOS RESULTS

demo: $(VENV)/.examples
	@$(BIN)/python examples/photo_edges.py $(if $(PHOTOS),--photos "$$PHOTOS") $(if $(RESULTS),--results "$$RESULTS")

# By file, since the examples of one page of the manual build on each other.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd,$(CORE))
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak

sanitize: $(VENV)/.dev
	.ci/sanitize $(BIN)/python

test-full: test test-heavy test-install test-matrix

test-heavy: $(FULL)/.full
	$(FULL)/bin/pytest -q -m heavy

test-install:
	PYTHON=$(PYTHON) .ci/install

test-matrix:
	.ci/matrix

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: $(call inputs,$(VENV)) | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q -e ".[examples$(CUDA)]"
	@touch $@

$(VENV)/.dev: $(call inputs,$(VENV)) | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q -e ".[dev]"
	@touch $@

$(VENV)/.bench: $(call inputs,$(VENV)) | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q torch==2.13.0 -e ".[bench$(CUDA)]"
	@touch $@

$(FULL)/.full: $(call inputs,$(FULL))
	$(PYTHON) -m venv $(FULL)
	@$(FULL)/bin/python .ci/find_compiler.py
	$(FULL)/bin/python -m pip install -q torch==2.14.1 torchvision==0.29.1 timm -e ".[dev]"
	@touch $@
