PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: test lint unit scenarios test-gpu demo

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
	$(BIN)/pytest -q tests/unit tests/replays

scenarios: .venv/installed
	$(BIN)/pytest -q --durations=10 tests/scenarios tests/gpu

# Installs nothing: it uses the Python that already has your CUDA build of torch.
test-gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest tests/gpu

demo: .venv/installed
	rm -f ddpwatch-runs/demo.pt
	$(BIN)/ddpwatch --log-format=console torchrun --standalone --nproc-per-node=2 --max-restarts=1 \
		examples/deadlock_and_resume.py --checkpoint=ddpwatch-runs/demo.pt
