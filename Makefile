PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
LOWEST := $(shell sed -n 's/^ *"transformers>=\(.*\)",/\1/p' pyproject.toml)
ON_LOWEST := $(addprefix tests/,base checkpoints cli equalities models released fusing/test_attach.py training/test_train.py)
QUICKEST := $(addprefix tests/,base cli data released models/test_fusion.py fusing/test_recipe.py)
VLLM := 0.35.0
# What vLLM requires for CUDA alone, or pins to a build for it.
FOR_CUDA := torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming

# Only the few modules that get imported are compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check demo test test-newest test-lowest test-vllm lint

demo: .venv/installed-media
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python examples/demo.py

check: lint
	$(PYTEST) -n 2 $(QUICKEST) tests/test_repository.py -k 'not wheel'

test: lint test-newest test-lowest

test-newest: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal

test-lowest: .venv/installed-dev .lowest/installed
	PYTHONPATH=$(CURDIR)/.lowest $(PYTEST) $(ON_LOWEST)

# vLLM's own warnings are not ours to fail on.
test-vllm: .vllm/installed
	OMP_NUM_THREADS=1 .vllm/bin/pytest -q -o filterwarnings=ignore tests/vllm_plugin

# mypy needs the package under its import name, whatever the clone is called.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typecheck && ln -sfn .. .typecheck/oblivion
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-media: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[media]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@ .venv/installed-media

# The lowest supported Transformers, which shadows the newest when it is on the path.
.lowest/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile --upgrade --no-deps --target .lowest 'transformers==$(LOWEST).0'
	touch $@

# vLLM pins an older Transformers, so it has an environment of its own.
.vllm/installed: pyproject.toml
	$(PYTHON) -m venv .vllm
	.vllm/bin/pip install -q --no-compile --no-deps vllm==$(VLLM)
	sed -n 's/^Requires-Dist: //p' .vllm/lib/*/site-packages/vllm-$(VLLM).dist-info/METADATA \
		| grep -Ev '^($(FOR_CUDA))|extra ==' > .vllm/requirements.txt
	.vllm/bin/pip install -q --no-compile --no-warn-conflicts -r .vllm/requirements.txt 'torch==2.14.*' pytest num2words \
		-e '.[media]'
	touch $@
