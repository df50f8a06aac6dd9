PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PYO3_PYTHON := $(BIN)/python

# `release` is what users get. `ci` builds much sooner, and lets the module and the Rust tests share their dependencies.
PROFILE ?= release
SHARING := $(if $(filter ci,$(PROFILE)),--features same-dependencies-as-tests)

# With -j, cargo would look for a job server that it is not given.
unexport MAKEFLAGS MFLAGS
# The tests import torch in a hundred processes, and only the first should have to compile it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test test-rust test-install test-arm lint lint-rust bench wheel bindings

build: .venv/.installed
	VIRTUAL_ENV=$(CURDIR)/.venv PATH="$(BIN):$$PATH" maturin develop --profile $(PROFILE) $(SHARING) --uv --quiet
	@# uv leaves no bytecode, and compiling it takes a command longer than its work does.
	$(BIN)/python -m compileall -q py-bindings/python
	$(BIN)/marey analyze --help >/dev/null

demo: build
	$(BIN)/marey demo

test: build test-rust
	$(BIN)/pytest -m "not alone" --numprocesses 2 --dist worksteal
	$(BIN)/pytest -m alone

test-rust:
	cargo test --profile ci --workspace --features marey-python/same-dependencies-as-tests

lint-rust: .venv/.installed
	cargo fmt --all --check
	cargo clippy --profile ci --workspace --all-targets --features marey-python/same-dependencies-as-tests -- -D warnings

lint: build lint-rust node_modules/.installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file py-bindings/stubtest.ini marey._native
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc

# A missed target fails it, but only after all have run.
bench: build
	@status=0; for bench in cupti_throughput.py recording.py faults.py mistakes.py "mistakes.py --held-out" "diff_gate.py --ranks 2" report.py memory.py buckets.py \
		predicting.py layouts_on_gloo.py "layouts_on_gpus.py $(SWEEP)" across_gpus.py scaling_out.py placing.py sharing.py staying_on.py scale.py \
		"against_hta.py $(TRACE)"; do $(BIN)/python benches/$$bench || status=1; done; exit $$status

wheel: .venv/.installed
	$(BIN)/maturin build --release --out dist
	$(BIN)/maturin sdist --out dist

test-install: wheel
	PYTHON=$(PYTHON) tests/install.sh

# qemu 7.2 aborts when a process with threads forks, as the test of loading does.
test-arm: .venv/.installed
	tests/arm.sh -n2 $(addprefix tests/test_record_,steps.py collectives.py) -k "not loading_collection"

bindings: .venv/.installed
	cupti-collector/cupti-sys/generate.sh

node_modules/.installed: package.json
	npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirements pyproject.toml --group dev
	touch $@
