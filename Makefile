PYTHON ?= python3
# Scenarios mostly wait, so several run on each core.
JOBS ?= 6
BIN := $(CURDIR)/.venv/bin
NEWEST_TORCH := 2.16.0
NEWEST := .venv-newest

.PHONY: test lint unit scenarios bytecode test-newest hunt hunt-quick test-trainers test-loops loops test-deploy test-gpu test-versions soak bench demo

test: lint unit scenarios

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/installed
	$(BIN)/pytest -q -n 2 tests/unit tests/replays tests/promises

# Under PYTHONDONTWRITEBYTECODE, every Python that a test starts would compile the package again.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q ddpwatch

scenarios: bytecode
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal --durations=10 tests/scenarios tests/gpu

# A second environment, of some gigabytes: PyPI has only a CUDA build of the newest torch.
NEWEST_TESTS = $(BIN)/python tests/versions/run.py --uv --torch=$(NEWEST_TORCH) --keep=$(NEWEST)
NEWEST_LIBRARIES = $(shell grep -hE '^(accelerate|lightning|transformers|wandb)=' requirements-dev.txt requirements-trainers.txt)

$(NEWEST)/installed: .venv/installed
	$(NEWEST_TESTS) --only-build --with $(NEWEST_LIBRARIES)
	touch $@

test-newest: $(NEWEST)/installed bytecode
	$(NEWEST_TESTS) --jobs=$(JOBS)

hunt-quick: $(NEWEST)/installed bytecode
	$(NEWEST)/bin/pytest -q tests/hunt

hunt: $(NEWEST)/installed bytecode
	$(NEWEST)/bin/python -m tests.hunt $(HUNT)

# Each of these environments has its own requirements, and takes torch and ddpwatch from .venv.
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-%/installed: .venv/installed requirements-%.txt
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(@D)/bin/python $(SITE))/shared.pth"
	DS_ACCELERATOR=cpu $(@D)/bin/pip install --quiet -r requirements-$*.txt
	touch $@

# py-spy is a program, so they find it on PATH.
test-trainers: export PATH := $(PATH):$(BIN)
test-trainers: .venv-trainers/installed .venv-oldest/installed bytecode
	.venv-trainers/bin/python -m pytest -q -n 2 tests/trainers
	.venv-oldest/bin/python -m pytest --disable-plugin-autoload -p xdist -q -n 4 tests/scenarios/test_trainers.py

test-deploy: .venv-launchers/installed
	LAUNCHERS_ENV=$(CURDIR)/.venv-launchers $(BIN)/pytest -q tests/deploy

test-loops: bytecode
	$(BIN)/pytest -q -n 2 tests/loops

loops: bytecode
	$(BIN)/python -m tests.loops $(LOOPS)

soak: .venv/installed
	$(BIN)/pytest -q -s tests/soak

bench: .venv/installed
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.snapshots
	$(BIN)/python -m benchmarks.fault_cost
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.swap
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/many_runs.py

# Installs nothing: it uses the Python that already has your CUDA build of torch.
test-gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest tests/gpu

# Builds an environment outside the tree, from PYTHON and torch TORCH. See docs/versions.md.
test-versions:
	$(PYTHON) tests/versions/run.py --torch='$(TORCH)' --keep='$(KEEP)'

# `make demo DEMO_ENV=.venv-newest` runs it on the newest torch.
DEMO_ENV ?= .venv
DEMO_BIN = $(CURDIR)/$(DEMO_ENV)/bin
# Three ranks make a majority; but where there are exactly two GPUs, use them.
DEMO_RANKS = $$($(DEMO_BIN)/python -c 'import torch; print(2 if torch.cuda.device_count() == 2 else 3)')

demo: $(DEMO_ENV)/installed
	@echo "First with no fault and no watchdog, for comparison:"
	$(DEMO_BIN)/torchrun --standalone --nproc-per-node=$(DEMO_RANKS) examples/deadlock_and_resume.py --faults
	$(DEMO_BIN)/ddpwatch --log-format=console torchrun --standalone --max-restarts=1 \
		--nproc-per-node=$(DEMO_RANKS) examples/deadlock_and_resume.py
