PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
# More flags for the server or for pytest.
ARGS ?=
# The release that `make test-sglang` tests. The default is the newest.
SGLANG ?= 1.0.1

BIN := .venv/bin
# A server is several processes that import the same packages: without bytecode each compiles them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-quick test-sglang test-compile test-slow lint

setup: .venv/.ready

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]' 'sglang==0.5.23' 'torch==2.14.1' 'torchvision==0.29.1'
	touch $@

serve: setup
	$(BIN)/python -m mxfp8_evals.demo --port $(PORT) $(MODEL) $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

QUICK := $(patsubst %,tests/layers/test_%.py,checkpoint_loading contract fusion moe_loading)
QUICK += tests/trainer/test_pushing.py
QUICK += tests/checkpoints tests/ops tests/unit --ignore tests/unit/test_doctor.py

test-quick: setup
	$(MAKE) test ARGS="$(QUICK) $(ARGS)"

SERVERS := tests/serving/test_seeded_models.py tests/serving/test_trainers.py

test-sglang: setup .venv/sglang/$(SGLANG)/.ready
	PYTHONPATH=$(CURDIR)/.venv/sglang/$(SGLANG) $(MAKE) test ARGS="$(SERVERS) tests/layers $(ARGS)"

# Another release shares the environment's torch. Releases from 1.0 on import two more packages.
.venv/sglang/%/.ready: | .venv/.ready
	$(BIN)/pip install --no-deps --upgrade --target $(@D) 'sglang==$*' blake3 meteorjson
	touch $@

test-compile: setup
	$(MAKE) test ARGS="-m slow tests/compile $(ARGS)"

test-slow: setup
	$(MAKE) test ARGS="-m slow tests/serving $(ARGS)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
