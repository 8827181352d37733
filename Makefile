PYTHON ?= python3
# The torch that the figures are for. Override it to try another: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers
EXTRAS ?= hf,dev
VENV ?= .venv
BIN = $(VENV)/bin
# The demo has two ranks, unless there is just one GPU. Read when its recipe runs, after the installation.
RANKS ?= $(shell $(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')
BUDGET ?= $(if $(filter 1,$(RANKS)),3GiB,1.25GiB)

# The phantom GPU needs torch's CUDA build, and nvFuser needs torch 2.10 and Python 3.12. Each has its own environment.
CUDA_TORCH ?= torch==2.14.1
NVFUSER_PYTHON ?= python3.12
IN_CUDA = $(MAKE) VENV=.venv-cuda TORCH='$(CUDA_TORCH)'
IN_NVFUSER = $(MAKE) VENV=.venv-nvfuser TORCH=torch==2.10.0 EXTRAS=hf,dev,nvfuser PYTHON='$(NVFUSER_PYTHON)'
PHANTOM = $(BIN)/python -m tests.phantom
# Nothing on a machine with a GPU, and otherwise the phantom.
ON_GPU = $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),,$(PHANTOM))
# `make test-phantom PART='not sweep'` runs the shorter tests alone.
PART ?= cuda

.PHONY: demo demo-sft test test-oldest test-newest test-sweep test-architectures test-faults test-gpu test-phantom \
	test-nvfuser lint bench bench-gpu bench-nvfuser phantom-tests nvfuser-tests gpu-steps

demo: $(VENV)/installed
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/finetune.py --budget $(BUDGET) $(ARGS)

demo-sft: $(VENV)/installed
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/sft.py $(ARGS)

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The long tests, such as every architecture through Inductor on the CPU. Only they need torchao, which slows every start.
test-sweep: $(VENV)/installed
	$(BIN)/pip install --quiet 'torchao>=0.18'
	$(BIN)/pytest -n 2 --dist worksteal -m sweep $(ARGS)

test-architectures: $(VENV)/installed
	$(BIN)/python -m benchmarks.architectures $(ARGS)

test-faults: $(VENV)/installed
	TQDM_DISABLE=1 $(BIN)/python -m tests.mesh.faults $(ARGS)

test-gpu: $(VENV)/installed
	$(BIN)/pytest -n 6 -m cuda $(ARGS)

test-phantom:
	$(IN_CUDA) phantom-tests

phantom-tests: $(VENV)/installed
	$(PHANTOM) --gpus 2 --values $(BIN)/pytest -n 2 --dist worksteal --timeout 900 -m 'cuda and not hollow and ($(PART))' $(ARGS)
	$(PHANTOM) --gpus 2 $(BIN)/pytest -n 2 --dist worksteal --timeout 900 -m 'cuda and hollow and ($(PART))' $(ARGS)

test-nvfuser:
	$(IN_NVFUSER) nvfuser-tests

nvfuser-tests: $(VENV)/installed
	$(ON_GPU) $(BIN)/python -c 'import thunder; assert thunder.nvfuser_executor, "Thunder finds no nvFuser"'
	$(ON_GPU) $(BIN)/pytest -m cuda tests/compat/test_nvfuser.py $(ARGS)

# The two ends of the `tested` range in pyproject.toml. Each installs several GB.
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.10.0 TRANSFORMERS=transformers==5.23.0

test-newest:
	$(MAKE) test VENV=.venv-newest TORCH='torch==2.16.*' TRANSFORMERS='transformers==5.27.*'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.fit
	for name in planning fusion compile overhead dry_run beyond soak; do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.overhead --pythonpath
	for n in 1 2 4; do $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $$n -m benchmarks.fsdp || exit; done
	for name in parallel context dry_run beyond; do $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.offload

bench-gpu:
	$(IN_CUDA) gpu-steps
	$(if $(ON_GPU),,.venv-cuda/bin/python -m benchmarks.pinned)

bench-nvfuser:
	$(IN_NVFUSER) gpu-steps ARGS='--nvfuser $(ARGS)'

gpu-steps: $(VENV)/installed
	$(ON_GPU) $(BIN)/python -m benchmarks.gpu $(ARGS)

$(VENV)/installed: pyproject.toml tracefit/compat/startup.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' '$(TRANSFORMERS)'
	touch $@
