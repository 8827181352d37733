PYTHON ?= python3
# The torch that the tests and figures are for. Override it to try another: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
RANKS ?= 2
BUDGET ?= 1.25GiB
BIN = .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/finetune.py --budget $(BUDGET) $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks.fit
	$(BIN)/python -m benchmarks.planning
	for n in 1 2 4; do $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $$n -m benchmarks.fsdp || exit; done
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.parallel
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.offload

.venv/installed: pyproject.toml tracefit/compat/startup.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[hf,dev]'
	touch $@
