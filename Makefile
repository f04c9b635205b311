# Needs Python 3.11 or newer and make. Everything else is installed on first use, into .venv and .tools.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Many tests wait for a lease or a grace period, so two cores keep five of them busy.
PYTEST := -m pytest -n 5 --dist worksteal
NEWEST_PYTHON = $$($(BIN)/python -c 'from tests.support.tools import newest_python as found; print(found())')
# What most depends on the version of Python, or of the SQLite that comes with it.
ON_THE_NEWEST := -k 'not postgres' tests/model/test_values.py tests/worker/test_worker.py \
	tests/store/database/test_transactions.py tests/store/fetching/test_plans.py tests/tasks/test_durable.py

.PHONY: demo test test-all test-newest test-pooler lint postgres tools bench chaos

demo: $(VENV)/.installed
	$(BIN)/oarlock demo $(ARGS)

# Needs only PostgreSQL, which it installs if need be. For example: make test ARGS="tests/tasks -k batch"
test:
	@$(MAKE) --no-print-directory -j 2 lint postgres
	$(BIN)/python $(PYTEST) -m 'not slow and not tools' $(ARGS)

# All that `make test` runs and all that it leaves out, in one run of pytest.
test-all:
	@$(MAKE) --no-print-directory -j 2 lint tools
ifndef ARGS
	$(NEWEST_PYTHON) $(PYTEST) -n 2 $(ON_THE_NEWEST)
endif
	$(BIN)/python $(PYTEST) $(ARGS)

# The whole suite on the newest CPython, and its PostgreSQL side through PgBouncer.
test-newest: $(VENV)/.installed-dev tools
	$(NEWEST_PYTHON) $(PYTEST) $(ARGS)

test-pooler: $(VENV)/.installed-dev tools
	OARLOCK_TEST_POOLER=1 $(BIN)/python $(PYTEST) -k 'not sqlite' $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

postgres: | $(BIN)/pip
	$(BIN)/python -m tests.support.cluster

tools: | $(BIN)/pip
	$(BIN)/python -m tests.support.tools

# For example: make bench ARGS="drain --rounds 1"
bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.installed-dev postgres
	$(BIN)/python -m tests.chaos $(ARGS)

# pip appears last, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Oarlock needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[postgres]'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: benchmarks/requirements.txt $(VENV)/.installed-dev
	$(INSTALL) -r benchmarks/requirements.txt
	@touch $@
