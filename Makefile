# Every target sets up what it needs in .venv, given Rust, Python 3.11 or later, and make.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/shardwright/_core.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find crates -name '*.rs' -o -name Cargo.toml)

export VIRTUAL_ENV := $(CURDIR)/.venv
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
# uv trusts the certificates that the system does, as pip and cargo do behind a proxy.
export UV_SYSTEM_CERTS := 1
# Without cached bytecode, every process that a test starts compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo dist test test-rust test-cuda-store test-oldest lint lint-rust lint-python format

build: $(EXTENSION)

demo: build
	$(BIN)/shardwright demo

# Not `maturin build --sdist`: its files have old dates, so cargo would reuse a stale build.
dist: .venv/ready
	rm -rf dist
	$(BIN)/maturin sdist --out dist
	$(BIN)/maturin build --release --out dist
	cargo test --locked --package shardwright --doc
	cargo package --locked --package shardwright --allow-dirty

# Two at a time, since compiling the kernels keeps only one core busy.
test:
	$(MAKE) --jobs=2 test-rust lint-python lint-rust
	$(BIN)/pytest

# Only the library's: any other kind of test would compile the kernels once more.
test-rust:
	cargo test --locked --package shardwright --lib

# The tests of sharded models again, with the cuda store on CPU tensors as their default device.
test-cuda-store: build
	SHARDWRIGHT_TEST_DEVICE=cuda $(BIN)/pytest tests/sharded tests/quantized tests/compat

# The installed wheel, with the oldest release of each dependency that pyproject.toml allows.
# NumPy's has wheels only for Python 3.11 and 3.12. TESTS takes pytest's arguments.
test-oldest: dist
	$(PYTHON) -m venv --clear .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--requirements pyproject.toml
	$(BIN)/uv pip install --quiet --python .venv-oldest --group test dist/*.whl
	.venv-oldest/bin/pytest $(TESTS)

lint: lint-rust lint-python

lint-rust: .venv/ready
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" cargo doc --locked --package shardwright --no-deps

lint-python: build
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/ready
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --requirements pyproject.toml --group dev
	touch $@

$(EXTENSION): .venv/ready $(RUST_SOURCES)
	PATH="$(VIRTUAL_ENV)/bin:$$PATH" maturin develop --release --locked --uv
	touch $@

-include benchmarks/bench.mk
