MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= 2
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
CLIENTS := $(VENV)/clients
NODE := $(VENV)/node
ISOLATE := tests/rigs/isolate.sh
# An editable install does not notice changes to the C++ sources by itself.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find src/kvbaton/kernels/cpu/csrc)
# Each job has a network of its own, since tests cut cables and take fixed ports.
PYTEST = $(BIN)/pytest --tx '$(JOBS)*popen//python=$(ISOLATE) $(BIN)/python' --dist loadfile --no-loadscope-reorder
# These only compute, and wait for nothing. So they get the time in which the others leave a core idle.
BACKGROUND_TESTS := $(foreach name,compiling attention adapters model,tests/kernels/cuda/test_$(name).py) \
	$(foreach name,chaos cache_stories crossed_stories crossed_features shares planning,tests/sim/test_$(name).py) \
	tests/model/test_quantized_layouts.py
PARTS ?= foreground background

.PHONY: test-foreground test-background
.PHONY: serve test test-rdma test-gpu test-cluster test-clients lint bench test-model test-releases

serve: $(VENV)/.installed  ## ARGS are passed on, as in: make serve ARGS="--decode 2"
	@exec $(BIN)/kvbaton serve $(MODEL) $(ARGS)

# Tests start hundreds of processes, which PYTHONDONTWRITEBYTECODE would make compile the source.
test: export PYTHONDONTWRITEBYTECODE =
test: test-model test-releases
	$(if $(ARGS),$(PYTEST) $(ARGS),@$(MAKE) --no-print-directory --jobs=2 --keep-going $(PARTS:%=test-%))

test-foreground:
	$(PYTEST) $(BACKGROUND_TESTS:%=--ignore=%)

# Its output is held back, so that it does not mix with the other part's.
test-background:
	@output=$$(nice -n 19 $(PYTEST) --timeout=0 $(BACKGROUND_TESTS) 2>&1); \
		status=$$?; printf '\n%s\n' "$$output"; exit $$status

# Takes minutes, in an emulated machine. The first run needs root on Debian, to install qemu.
test-rdma: $(VENV)/.installed-dev
	tests/rigs/rdma/prepare.sh
	PATH="$(abspath $(BIN)):$$PATH" tests/rigs/rdma/run.sh env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		python -m pytest tests/rdma --confcutdir=tests/rdma -p no:cacheprovider -v -rP --color=no --tb=short \
		-W ignore::pytest.PytestConfigWarning $(ARGS)

# Builds the image and boots a one-node Kubernetes. It needs root on Debian 12, micromamba and npm.
test-cluster: test-model
	PATH="$(abspath $(BIN)):$$PATH" tests/rigs/cluster/run.sh python -m pytest tests/cluster -v $(ARGS)

# The first run needs micromamba, to install Node.js.
test-clients: test-model $(CLIENTS)/.installed $(NODE)/.installed
	CLIENTS=$(abspath $(CLIENTS))/bin NODE_CLIENTS=$(abspath $(NODE)) \
		$(ISOLATE) $(BIN)/pytest tests/clients -v -rP $(ARGS)

test-gpu: $(VENV)/.installed-dev
	PYTHON=$(abspath $(BIN))/python LIMIT=30000 $(ISOLATE) tests/gpu/check.sh $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the tables in docs/performance.md. It needs an idle machine.
bench: test-model
	HF_HUB_OFFLINE=1 LIMIT=30000 $(ISOLATE) $(BIN)/python -m benchmarks $(ARGS)

# Tests and benchmarks have no network, so the model comes first.
test-model: $(VENV)/.installed-dev
	$(BIN)/python -m tests.support.real_model

# So do the earlier releases that upgrades are tested from. Each is built once, from git's history.
test-releases: $(VENV)/.installed-dev
	$(BIN)/python -m tests.support.releases

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvbaton needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# Apart, since they pin their own dependencies. They borrow what fits from ours, such as torch.
$(CLIENTS)/.installed: tests/clients/requirements.txt | $(VENV)/.installed-dev
	$(PYTHON) -m venv $(CLIENTS)
	echo $(abspath $(VENV))/lib/python3*/site-packages >"$$(echo $(CLIENTS)/lib/python3*/site-packages)/ours.pth"
	$(CLIENTS)/bin/pip install --requirement $<
	@touch $@

# The AI SDK needs a newer Node.js than Debian has.
$(NODE)/bin/node: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(NODE)) --channel conda-forge nodejs=24.16.0

$(NODE)/.installed: tests/clients/package.json | $(NODE)/bin/node
	cp $< $(NODE)/
	cd $(NODE) && PATH="$$PWD/bin:$$PATH" npm install --no-package-lock --ignore-scripts --no-audit --no-fund
	@touch $@

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps trl # the tests read only its chat templates
	@touch $@ $(VENV)/.installed
