PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
LOWEST := $(shell sed -n 's/^ *"transformers>=\(.*\)",/\1/p' pyproject.toml)
ON_LOWEST := $(addprefix tests/,models equalities/test_decoding.py test_adopt.py test_cli.py test_fusion.py test_train.py)
VARIANTS := attention_only or own_parents or muse_on_rnj1 or omni_host

# Only the few modules that get imported are compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-lowest lint

demo: .venv/installed
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python examples/demo.py

test: lint test-newest test-lowest

test-newest: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal

test-lowest: .venv/installed-dev .lowest/installed
	PYTHONPATH=$(CURDIR)/.lowest $(PYTEST) $(ON_LOWEST) -k 'not (test_decoding.py and ($(VARIANTS)))'

# mypy needs the package under its import name, whatever the clone is called.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typecheck && ln -sfn .. .typecheck/oblivion
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@ .venv/installed

# The lowest supported Transformers, which shadows the newest when it is on the path.
.lowest/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile --upgrade --no-deps --target .lowest 'transformers==$(LOWEST).0'
	touch $@
