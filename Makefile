# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
VENV ?= .venv
SOURCE ?= demo/scene.mp4
BIN := $(VENV)/bin

.PHONY: demo test lint platforms manual bench reference

demo: $(VENV)/ready $(if $(filter demo/scene.mp4,$(SOURCE)),demo/scene.mp4)
	mkdir -p demo
	$(BIN)/aclflow run motion "$(SOURCE)" --output demo/boxes.mp4 --results demo/boxes.jsonl --overwrite

demo/scene.mp4: | $(VENV)/ready
	mkdir -p demo
	$(BIN)/python examples/make_scene.py $@

test: $(VENV)/ready-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(VENV)/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

platforms: $(VENV)/ready-dev
	$(BIN)/python -m tests.platforms $(PLATFORMS)

manual: $(VENV)/ready-dev
	$(BIN)/mkdocs build

bench: $(VENV)/ready-dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/chart.py
	$(BIN)/python benchmarks/streams.py edges prepare --halide
	$(BIN)/python benchmarks/streams.py --sizes 720p 4k 8k --rounds 3
	$(foreach name,overhead files growth placement tuning bandwidth feeds many_cameras each_operator,$(BIN)/python benchmarks/$(name).py &&) true

reference: $(VENV)/ready-dev
	$(BIN)/python docs/reference.py

# PoCL's wheel is installed only where no OpenCL works, and removed again if it does not work either.
HAS_OPENCL = $(BIN)/python -c 'import aclflow, sys; sys.exit(not any(d.startswith("cl:") for d in aclflow.available_devices()))'

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable .
	@$(HAS_OPENCL) || $(BIN)/pip install --quiet --editable '.[pocl]' || true
	@$(HAS_OPENCL) || { $(BIN)/aclflow devices; $(BIN)/pip uninstall --quiet --yes pocl-binary-distribution; }
	touch $@

$(VENV)/ready-dev: $(VENV)/ready
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
