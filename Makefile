PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PROTOS := $(wildcard protos/kvrelay/v1/*.proto)

# Each process takes a run of neighbouring tests, which share their models and clusters.
FAST_TESTS = $(BIN)/pytest -m "not slow and not large and not emulated" -n 2 --dist worksteal
# The tests of the core that start no server process.
QUICK := tests/engine tests/release tests/prompt tests/rpc/test_kv_codec.py \
	-k "not (exported or test_export or test_grammar or test_limits)"

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# Writes the stubs under the folder given as the argument.
protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

.PHONY: install demo reference stubs check-stubs lint test-quick test test-fast test-slow test-models \
	test-arm chaos test-network bench

install: $(INSTALLED)

# Over half of the installed source, and next to none of it is ever imported.
SELDOM_IMPORTED := tests?|examples|transformers/models|pandas|scipy|sklearn|numba|coremltools|matplotlib

# pip would byte-compile on one core. Like pip, go past files that this Python cannot parse.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable '.[dev]'
	@echo 'Byte-compiling the installed packages'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/($(SELDOM_IMPORTED))/' .venv/lib || true
	touch $@

demo: install
	$(BIN)/python examples/demo.py $(if $(IMAGE),"$(IMAGE)")

reference: install
	$(BIN)/python docs/write_reference.py

stubs: install
	$(call protoc,client)

check-stubs: install
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call protoc,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ -x py.typed $$fresh/kvrelay/v1 client/kvrelay/v1 \
	|| { echo "The stubs are out of date: run 'make stubs'."; exit 1; }

lint: check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

test-quick: install
	$(BIN)/ruff check .
	$(FAST_TESTS) --lowering never $(QUICK)

# Side by side, since the linters use one core.
test: install
	$(MAKE) --no-print-directory -j 2 lint test-fast

test-fast: install
	$(FAST_TESTS) --lowering first

# Where there is neither promtool nor apt, its tests are skipped.
$(BIN)/promtool: | $(INSTALLED)
	-command -v promtool || tests/deploy/fetch_promtool.sh $@

test-slow: install $(BIN)/promtool
	$(BIN)/pytest -m slow -n 2 --dist worksteal

test-models: install
	$(BIN)/pytest -m large

test-arm: install
	tests/arm/set_up.sh .venv/aarch64 $(BIN)/pip
	$(BIN)/pytest -m emulated -n 2 --dist worksteal --timeout 7200

chaos: install
	$(BIN)/python -m tests.chaos $(if $(MODEL),"$(MODEL)")

# Needs root, so no other target runs it.
test-network: install
	tests/network/run.sh $(BIN)/python

# For the flags: make bench ARGS=--help
bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)
