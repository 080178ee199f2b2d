# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch with torchvision takes over 5 GB, so the heavy tests have an environment of their own.
FULL := .venv-full
# The demo takes the best device, so where there is a GPU it needs CUDA's packages.
CUDA := $(if $(shell command -v nvidia-smi),$(shell echo ,cuda))

# The compiled parts, as this environment's Python names them. Only Linux has the last.
SUFFIX := import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))
EXTENSIONS := $(addprefix chankit/,_core/compiled native/operations testing/diversion)
EXTENSIONS += $(if $(filter Linux,$(shell uname -s)),chankit/processes/shared)
CORE := $(addsuffix $(shell $(or $(wildcard $(BIN)/python),$(PYTHON)) -c '$(SUFFIX)'),$(EXTENSIONS))
SOURCES := $(wildcard chankit/*/*.pyx $(addprefix chankit/*/parts/*.,pyx pxd h))

.PHONY: demo test lint docs bench soak sanitize core gpu-bundle test-full test-heavy test-install test-matrix
# Every install builds the core too. So a target lists it last, and by then it is often fresh.
.NOTPARALLEL:

# Folder names are text: make must not expand a `$` in them.
override PHOTOS := $(value PHOTOS)
override RESULTS := $(value RESULTS)
export PHOTOS RESULTS

demo: $(VENV)/.examples $(CORE)
	@$(BIN)/python examples/photo_edges.py $(if $(PHOTOS),--photos "$$PHOTOS") $(if $(RESULTS),--results "$$RESULTS")

# By file, since the examples of one page of the manual build on each other.
# Tests start many processes, and each would compile chankit anew where bytecode is not written.
test: $(VENV)/.dev $(CORE)
	@$(BIN)/python -m compileall -q chankit
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd,$(SOURCES))
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev $(CORE)
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.bench $(CORE)
	$(BIN)/python -m benchmarks

soak: $(VENV)/.dev $(CORE)
	$(BIN)/python -m tests.soak

sanitize: $(VENV)/.dev
	.ci/sanitize $(BIN)/python

gpu-bundle:
	@.ci/gpu-bundle $(or $(wildcard $(BIN)/python),$(PYTHON))

core: $(CORE)
	@:

test-full: test test-heavy test-install test-matrix

test-heavy: $(FULL)/.full
	@$(MAKE) --no-print-directory VENV=$(FULL) core
	$(FULL)/bin/pytest -q -m heavy

test-install:
	.ci/install

test-matrix:
	.ci/matrix

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(CORE): $(SOURCES) setup.py | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q --no-deps -e .

$(VENV)/.examples: setup.cfg | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q -e ".[examples$(CUDA)]"
	@touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q -e ".[dev]"
	@touch $@

$(VENV)/.bench: setup.cfg | $(BIN)/python
	@$(BIN)/python .ci/find_compiler.py
	$(BIN)/python -m pip install -q torch==2.13.0 -e ".[bench]"
	@touch $@

$(FULL)/.full: setup.cfg
	$(PYTHON) -m venv $(FULL)
	@$(FULL)/bin/python .ci/find_compiler.py
	$(FULL)/bin/python -m pip install -q torch==2.14.1 torchvision==0.29.1 timm sentence-transformers -e ".[dev]"
	@touch $@
