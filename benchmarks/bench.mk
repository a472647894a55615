# `make bench` runs the Rust micro-benchmarks and every row. `make bench ROWS="step/sgd forward"`
# picks rows by name, prefix or glob, and BENCH_FLAGS takes the other options of `-m benchmarks`.
.PHONY: bench bench-kernels test-peer

bench-kernels:
	cargo bench --locked --package shardwright --bench kernels

# Both systems run on the peer's PyTorch: our extension is abi3 and links no libtorch.
bench: build .venv-peer/ready $(if $(ROWS)$(BENCH_FLAGS),,bench-kernels)
	set -f; PYTHONPATH=python .venv-peer/bin/python -m benchmarks $(BENCH_FLAGS) $(ROWS)

# The tests that need TorchRec, and those of PyTorch's private hooks on the peer's older PyTorch.
test-peer: build .venv-peer/ready
	.venv-peer/bin/python -c "import torchrec"
	PYTHONPATH=python .venv-peer/bin/python -m pytest tests/peer tests/interop \
		tests/sharded/test_torch_checkpoint.py

# TorchRec goes in without its dependencies, which name the GPU build of FBGEMM.
.venv-peer/ready: benchmarks/peer-requirements.txt | .venv/ready
	$(PYTHON) -m venv .venv-peer
	$(BIN)/uv pip install --quiet --python .venv-peer --requirements $<
	$(BIN)/uv pip install --quiet --python .venv-peer --no-deps torchrec==1.9.2
	touch $@
