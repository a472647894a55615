# `make bench` runs the Rust micro-benchmarks and every row. `make bench ROWS="step/sgd forward"`
# picks rows by name, prefix or glob, and BENCH_FLAGS takes the other options of `-m benchmarks`.
.PHONY: bench bench-kernels

bench-kernels:
	cargo bench --locked --package shardwright --bench kernels

# Both systems run on the peer's PyTorch: our extension is abi3 and links no libtorch.
bench: build .venv-peer/ready $(if $(ROWS)$(BENCH_FLAGS),,bench-kernels)
	set -f; PYTHONPATH=python .venv-peer/bin/python -m benchmarks $(BENCH_FLAGS) $(ROWS)

# TorchRec goes in without its dependencies, which name the GPU build of FBGEMM.
.venv-peer/ready: benchmarks/peer-requirements.txt | .venv/ready
	$(PYTHON) -m venv .venv-peer
	$(BIN)/uv pip install --quiet --python .venv-peer --requirements $<
	$(BIN)/uv pip install --quiet --python .venv-peer --no-deps torchrec==1.9.2
	touch $@
