PYTHON ?= python3
VENV ?= .venv
CONFIGS ?= configs/
# build, or dispatcher for what its calls would refuse or leave to the trainer.
FOR ?= build
RANKS ?= 1
# Left empty, a second device is simulated.
DEVICE ?=
# How many random configs and layouts `make fuzz` tries.
SEEDS ?= 1000
# Left empty, `make bench` runs them all.
ROWS ?=
CONFORMANCE ?= ../shared/conformance/run.py

# torch and FBGEMM are compiled against each other, so these three move together.
TORCH ?= 2.13.0
FBGEMM ?= 1.8.0
TORCHREC ?= 1.8.0
# cuda, cpu, or none where TorchRec has no wheels.
TABLES ?= $(shell [ "$$(uname -s)" != Linux ] && echo none || { nvidia-smi >/dev/null 2>&1 && echo cuda || echo cpu; })

BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet

.PHONY: help setup check demo test fuzz lint conformance bench generated

help:  ## List these targets
	@sed -n 's/^\([a-z]*\):.*## /  make \1\t/p' Makefile | expand -t 20

setup: $(VENV)/.full  ## Install all that the tests, examples and plots need

check: $(VENV)/.light  ## Check CONFIGS (configs/ by default), FOR build or dispatcher; installs no torch
	@$(BIN)/python -m tzopt check --for $(FOR) $(CONFIGS)

demo: $(VENV)/.full  ## Check a config and train a recommender from it, on RANKS ranks
	@$(BIN)/python -m tzopt check configs/demo.config
	@OMP_NUM_THREADS=1 $(BIN)/python $(if $(filter-out 1,$(RANKS)),$(TORCHRUN)) examples/demo.py

TORCHRUN = -m torch.distributed.run --nproc-per-node $(RANKS) \
	--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

test: $(VENV)/.full  ## Run the tests; with DEVICE=cuda, those of tests/device on a GPU
	TABLES=$(TABLES) $(BIN)/python -m pytest -q -n 2 --dist loadfile
	TABLES=$(TABLES) DEVICE=$(DEVICE) $(BIN)/python -m pytest -q -n 2 tests/device

fuzz: $(VENV)/.full  ## Hold SEEDS random configs, layouts and resumes against one process
	TABLES=$(TABLES) SEEDS=$(SEEDS) $(BIN)/python -m pytest -q tests/distributed/test_any_layout.py

lint: $(VENV)/.full  ## Check style, types, layers, the schema and generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/released/schema.binpb
	scripts/gen_protos.sh --check
	$(BIN)/python scripts/gen_docs.py --check

generated: $(VENV)/.full  ## Regenerate code and the references, from protos/ and docstrings
	scripts/gen_protos.sh
	$(BIN)/python scripts/gen_docs.py

conformance: $(VENV)/.full  ## Run the conformance suite at CONFORMANCE
	$(BIN)/python $(CONFORMANCE) configs mistakes curves dense tables recipes ftrl

bench: $(VENV)/.full  ## Measure speed and memory beside the peers
	$(PIP) -e '.[bench]'
	@# Kept apart: timm wants torchvision, whose wheels do not go with every build of torch.
	$(PIP) --no-deps --upgrade --target $(VENV)/peers timm
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks $(ROWS)

$(VENV)/.light:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'protobuf>=4.25'
	@touch $@

$(VENV)/.full: pyproject.toml | $(VENV)/.light
	@echo "Installing into $(VENV), with TorchRec for: $(TABLES). The first time takes a few minutes."
	$(PIP) torch==$(TORCH) -e '.[dev$(EXTRA_$(TABLES))]' $(PINS_$(TABLES))
	$(if $(filter cpu,$(TABLES)),$(PIP) --no-deps torchrec==$(TORCHREC))
	@touch $@

EXTRA_cpu := ,cpu
PINS_cpu := fbgemm-gpu-cpu==$(FBGEMM)
EXTRA_cuda := ,cuda
PINS_cuda := fbgemm-gpu==$(FBGEMM) torchrec==$(TORCHREC)
