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
OLDEST_DEPENDENCIES = $$($(BIN)/python -c 'from tests.support.tools import oldest_dependencies as found; print(found())')
# Enough to use each dependency in earnest. Only psycopg needs PostgreSQL.
ON_THE_OLDEST := -m 'not tools' -k '(not postgres or test_deadlines) and not agree and not any_text' \
	tests/cli/test_commands.py tests/client/test_encryption.py tests/client/test_declarations.py \
	tests/model/test_annotations.py tests/model/test_recurrence.py tests/store/schedules/test_crontab.py \
	tests/store/database/test_deadlines.py tests/telemetry/test_metrics.py tests/telemetry/test_tracing.py \
	tests/server/test_connections.py tests/server/api/test_access.py tests/server/dashboard/test_access.py \
	tests/contrib/test_neighbours.py::test_sentry_gets_each_failure_once_in_its_own_scope_and_no_secret \
	tests/worker/test_worker.py::test_reload_runs_the_new_code_and_outlives_a_syntax_error

.PHONY: demo test test-all test-oldest test-newest test-pooler lint postgres tools bench chaos

demo: $(VENV)/.installed
	$(BIN)/oarlock demo $(ARGS)

# Needs only PostgreSQL, which it installs if need be. For example: make test ARGS="tests/tasks -k batch"
test:
	@$(MAKE) --no-print-directory -j 2 lint postgres
	$(BIN)/python $(PYTEST) -n 4 -m 'not slow and not tools' $(ARGS)

# All that `make test` runs and all that it leaves out, in one run of pytest.
test-all:
	@$(MAKE) --no-print-directory -j 2 lint tools
ifndef ARGS
	$(NEWEST_PYTHON) $(PYTEST) -n 2 $(ON_THE_NEWEST)
	@$(MAKE) --no-print-directory test-oldest
endif
	$(BIN)/python $(PYTEST) $(ARGS)

# With each dependency at the lowest version that pyproject.toml allows.
test-oldest: $(VENV)/.installed-dev postgres
	$(OLDEST_DEPENDENCIES) $(PYTEST) $(ON_THE_OLDEST) $(ARGS)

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
