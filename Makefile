PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# An editable install compiles nothing, and where Python may not write bytecode each start would do it again.
COMPILE := $(BIN)/python -m compileall -q hasched raft storage soak
PYTEST := $(COMPILE) && $(BIN)/python -m pytest

.PHONY: run install test lint test-slow test-soak test-clients test-compose test-browser test-mpi test-vm
.PHONY: test-lowest test-newest conda-clients test-slurm docs

run: install
	@$(BIN)/hasched up
	@$(BIN)/hasched run -- echo "Hello from hasched"
	@printf '\nNext:\n  . .venv/bin/activate\n  hasched submit -- sleep 30\n  hasched jobs\n  hasched status\n  hasched down\n'

install: .venv/.installed
	@$(COMPILE)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hasched needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e .
	@touch $@

.venv/.extra-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e '.[$*]'
	@touch $@ .venv/.installed

# Most tests wait on other processes, so there are more runners than a small machine has cores.
PARALLEL := -n 4 --dist loadfile

test: .venv/.extra-dev
	$(PYTEST) -q $(PARALLEL)

test-slow: .venv/.extra-dev
	$(PYTEST) -q $(PARALLEL) -m slow

test-soak test-compose test-vm test-slurm: test-%: .venv/.extra-dev
	$(PYTEST) -q -m $*

test-browser: test-%: .venv/.extra-dev .venv/.extra-%
	$(PYTEST) -q -m $*

test-mpi: .venv/.extra-dev .venv/.extra-mpi
	.ci/install-mpi
	$(PYTEST) -q -m mpi tests/mpi

# The two installs mostly wait for downloads, so they go side by side.
test-clients: .venv/.extra-dev
	$(MAKE) --no-print-directory -j 2 .venv/.extra-clients conda-clients
	$(PYTEST) -q -n 3 -m clients tests/clients

conda-clients:
	.ci/conda-clients

# The longest files are left to `make test`: they explore hasched's own logic, whose libraries other tests cover.
LONGEST := tests/*/test_properties.py tests/raft/test_random_schedules.py tests/cluster/test_failover.py
test-lowest: LONGEST += tests/soak/sim/test_simulation.py

test-lowest test-newest: test-%:
	PYTHON=$(PYTHON) .ci/test-versions $* -q $(PARALLEL) $(addprefix --ignore=,$(wildcard $(LONGEST)))

docs: .venv/.extra-docs
	$(BIN)/mkdocs build

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
