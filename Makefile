PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow test-installs lint gpu-check bench docs

demo: $(READY)
	$(BIN)/whyidle demo

# A verdict can turn on having the cores to itself, so what fails beside another test runs again alone.
test: $(READY)
	$(BIN)/pytest -q --cache-clear -n 2 --dist worksteal || $(BIN)/pytest -q --last-failed

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

# The packages, old frameworks and systems built on them, each in an environment of its own.
test-installs: $(READY)
	$(BIN)/pytest -q -m installs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

# Installs nothing: it runs in the environment that has the machine's CUDA builds.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest -q -m gpu $(ONLY)
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/examples.py

bench: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/sensors.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/sampler.py
	$(BIN)/python benchmarks/examples.py
	$(BIN)/python benchmarks/long_run.py

docs: $(READY)
	$(BIN)/whyidle rules --markdown > docs/rules.md

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
