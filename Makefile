PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SIMGPU := simgpu/simgpu

.PHONY: demo test test-long test-slow test-installs test-stacks test-versions lint gpu-check gpu-sim gpu-sim-values bench docs

demo: $(VENV)/.demo
	$(BIN)/whyidle demo --tune

test: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist worksteal

test-long: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'long and not slow'

# Everything that needs no GPU, with each process started afresh.
test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal --cold -m 'not gpu and not installs and not stacks and not versions'

# The packages and old frameworks, each in an environment of its own.
test-installs: $(READY)
	$(BIN)/pytest -q -m installs

# Real libraries against their own logs, one at a time, since their rates are compared.
test-stacks: $(READY)
	rm -f build/stacks.md
	$(BIN)/pytest -q -m stacks tests/stacks/test_stacks.py

# The oldest torch, a middle one and the newest, each on a Python from conda-forge.
test-versions: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m versions tests/stacks/test_versions.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

# Installs nothing: it runs in the environment that has the machine's CUDA builds.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_check.py $(PARTS) $(if $(OUT),--out $(OUT))

# Timed tests run alone: the simulated device shares its cores with the host.
gpu-sim: gpu-sim-values
	SIMGPU_DEVICES=2 $(SIMGPU) pytest -q simgpu
	$(SIMGPU) pytest -q -rs -m 'gpu and paced' tests/gpu

gpu-sim-values:
	$(SIMGPU) pip install --quiet -e . hypothesis pillow pytest pytest-timeout pytest-xdist transformers
	SIMGPU_DEVICES=2 $(SIMGPU) pytest -q -rs -n 2 -m 'gpu and not paced' tests/gpu

bench: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/sensors.py
	$(BIN)/python benchmarks/figures.py gains
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/recipes.py --by-hand
	$(BIN)/python benchmarks/comparing.py
	$(BIN)/python benchmarks/auto.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/pip install --quiet peft
	$(BIN)/python benchmarks/everyday.py
	$(BIN)/python benchmarks/sampler.py
	$(BIN)/python benchmarks/examples.py
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/smi_log.py

docs: $(READY)
	$(BIN)/whyidle rules --markdown > docs/rules.md

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[demo]'
	touch $@
