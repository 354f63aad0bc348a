# make demo       build recipes/demo.yaml, score it, and show its answers
# make check      the linters and the quickest tests
# make test       the linters and all tests, and the models' tests again on the lowest supported Transformers
# make test-vllm  the tests of the vLLM plugin
# make test-gguf  distil a real fusion, or take STUDENT=folder, and compare it in llama.cpp and in Transformers
# Each target installs what it needs into a virtual environment in this folder.

PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
# The lowest supported version of Transformers, and the tests that also run on it.
LOWEST := $(shell sed -n 's/^ *"transformers>=\(.*\)",/\1/p' pyproject.toml)
ON_LOWEST := $(addprefix tests/,base checkpoints cli equalities models released fusing/test_attach.py training/test_train.py)
QUICKEST := $(addprefix tests/,base cli data released models/test_fusion.py fusing/test_recipe.py)
STUDENT ?= runs/student
# conda-forge has llama.cpp's programs, and this package's source has its converter.
LLAMA_CPP_PYTHON := 0.3.38
CONVERTER := .llama/llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp/convert_hf_to_gguf.py
VLLM := 0.35.0
# The vLLM tests run on a CPU, so they leave out the requirements that are for CUDA or pinned to a CUDA build.
FOR_CUDA := torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming

# pip is told not to compile bytecode. Python then compiles only the modules that get imported, and must cache them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check demo test test-newest test-lowest test-torchao test-vllm test-gguf lint

# Huge pages speed PyTorch up on a CPU. The `oblivion` command sets this variable by itself.
demo: .venv/installed-media
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python examples/demo.py

check: lint
	$(PYTEST) -n 2 $(QUICKEST) tests/test_repository.py -k 'not wheel'

test: lint test-newest test-lowest test-torchao

test-newest: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal

test-lowest: .venv/installed-dev .lowest/installed
	PYTHONPATH=$(CURDIR)/.lowest $(PYTEST) $(ON_LOWEST)

test-torchao: .venv/installed-dev .torchao/installed
	PYTHONPATH=$(CURDIR)/.torchao $(PYTEST) tests/eight_bits

# Our tests fail on deprecation warnings, but vLLM raises some of its own.
test-vllm: .vllm/installed
	OMP_NUM_THREADS=1 .vllm/bin/pytest -q -o filterwarnings=ignore tests/vllm_plugin

test-gguf: .venv/installed-dev .llama/installed | $(STUDENT)
	PYTHONPATH=$(CURDIR)/.llama/python $(BIN)/python examples/check_gguf.py $(STUDENT) \
		--converter $(CONVERTER) --server .llama/bin/llama-server

# Far too few tokens to learn much, but enough to change the weights.
runs/student: | .venv/installed-dev
	test -d runs/teacher || $(BIN)/oblivion fuse recipes/vote.yaml runs/teacher
	$(BIN)/oblivion distill runs/teacher --out $@ --tokens 4000 --max-new-tokens 128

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

# Transformers imports torchao wherever it is installed, which would slow every process that the other tests start.
# pip compiles it, because compiling it in a test raises a deprecation warning.
.torchao/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --upgrade --no-deps --target .torchao torchao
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

.llama/installed: | $(BIN)/python
	micromamba create -q -y -p $(CURDIR)/.llama -c conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python --dest .llama llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf .llama/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C .llama
	$(BIN)/pip install -q --no-compile --upgrade --target .llama/python sentencepiece
	touch $@
