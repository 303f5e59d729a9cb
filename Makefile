PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
EXTRAS := dev,celery,claude-code,httpx,a2a,langchain,mcp,openai-agents,pydantic-ai

# Modules are compiled as they are first used, and the many processes that tests start must not each do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo stack test test-slow test-all fuzz bench chaos lint pins wheels

demo: .venv/installed
	@exec $(BIN)/fleetcontrol demo $(ARGS)

stack: .venv/installed
	@exec $(BIN)/fleetcontrol stack $(ARGS)

# tests/planning.py says which are slow.
test: .venv/installed-dev
	$(PYTEST) --numprocesses 2 -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) --numprocesses 4 -m slow $(ARGS)

test-all: .venv/installed-dev
	$(PYTEST) --numprocesses 4 $(ARGS)

# Each SEED draws another sample, and DEPTH multiplies its size.
DEPTH ?= 1
FUZZED := tests/bad_input tests/verdicts/test_reach_against_a_model.py \
	tests/configuration/test_applying.py::test_no_damage_to_a_file_gets_past_a_clear_answer
fuzz: .venv/installed-dev
	FLEETCONTROL_TEST_FUZZ=$(DEPTH) FLEETCONTROL_TEST_SEED=$(SEED) $(BIN)/pytest $(FUZZED) --timeout $$((900 * $(DEPTH))) $(ARGS)

bench: .venv/installed-dev
	@$(PIP) install --quiet --constraint .ci/constraints.txt matplotlib
	$(BIN)/python -m tests.benchmarks $(ARGS)

chaos: .venv/installed-dev
	@exec $(BIN)/python -m tests.chaos $(ARGS)

# Django's settings make a data folder when they load, so the checks get one of their own.
lint: export FLEETCONTROL_DATA_DIR := $(CURDIR)/.venv/lint-data
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/fleetcontrol makemigrations --check --dry-run

# fleetcontrol and fleetcontrol-guard, into dist/.
wheels: | $(BIN)/pip
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist . ./fleetcontrol/guard

# Pin the newest version of everything that pyproject.toml allows.
pins:
	$(PYTHON) -m venv --clear .venv/pins
	.venv/pins/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	.venv/pins/bin/pip freeze --exclude-editable > .ci/constraints.txt
	rm -r .venv/pins

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fleetcontrol needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml .ci/constraints.txt | $(BIN)/pip
	@echo "Installing fleetcontrol into .venv"
	@$(PIP) install --quiet --no-compile --constraint .ci/constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml .ci/constraints.txt | $(BIN)/pip
	@echo "Installing fleetcontrol and its test tools into .venv"
	@$(PIP) install --quiet --no-compile --constraint .ci/constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@ .venv/installed
