PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TRACE := build/trace
NIGHTLY_TRACE := build/nightly-trace
LINTERS := build/linters
PROMTOOL ?= build/prometheus/usr/bin/promtool
LWS_CRD ?= build/leaderworkersets.yaml

export VLLM_HOST_IP := 127.0.0.1
export VLLM_NO_USAGE_STATS := 1
export GLOO_SOCKET_IFNAME := lo
# uv installs no bytecode, so under this setting every process would compile vLLM anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install mooncake serve lint lint-delivery model-cache test nightly kernels contract bench constraints seams

ifeq ($(wildcard /dev/davinci_manager),)
install: $(INSTALLED)
# A file's tests share engines, so they stay together. A card takes one test at a time.
PARALLEL := --numprocesses 2 --dist loadfile
else
# A card needs the builds that docs/install.md describes, so use the active environment.
BIN := $(patsubst %/,%,$(dir $(shell command -v $(PYTHON))))
install:
endif

# uv, because pip cannot resolve vLLM's pins. The two reference implementations go in without
# their dependencies, which pin other releases of torch and transformers.
$(INSTALLED): pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --no-deps \
		dflash speculators hs-connectors
	touch $@

# Mooncake's wheel needs these libraries. Where they cannot be installed, its tests are skipped.
MOONCAKE_NEEDS := libibverbs1 libnuma1 libcurl4
LOAD_MOONCAKE := $(BIN)/python -c 'import mooncake.engine'
mooncake: install
	@if $(LOAD_MOONCAKE) 2>/dev/null; then :; \
	elif [ -e $(INSTALLED) ] && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -qq --no-install-recommends $(MOONCAKE_NEEDS) && \
		$(LOAD_MOONCAKE); \
	else \
		echo "Mooncake does not load, so its tests will be skipped. It needs $(MOONCAKE_NEEDS)."; \
	fi

serve: install
	$(BIN)/vllm-ascend demo $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --cache-dir build/import-linter
	$(BIN)/mypy

# Needs micromamba, Node.js and apt. actionlint runs shellcheck on the workflow's scripts.
lint-delivery: install $(LINTERS) $(PROMTOOL) $(LWS_CRD)
	PATH="$(abspath $(LINTERS))/bin:$$PATH" actionlint
	$(LINTERS)/bin/shellcheck --external-sources docker/*.sh docker/cxx20/bisheng vllm_ascend/patches/*.sh \
		$(filter-out %.py %/__pycache__,$(wildcard tools/kernel_check/stand_ins/*)) .ci/run
	for file in Dockerfile Dockerfile.a3; do npx --yes dockerfile-utils@0.16.3 lint $$file || exit; done
	$(BIN)/uv tool run kubernetes-validate==1.37.0 --strict \
		deploy/kubernetes.yaml deploy/two-nodes.yaml deploy/disaggregated.yaml
	$(BIN)/python -m tools.custom_resources $(LWS_CRD) deploy/two-nodes.yaml
	$(PROMTOOL) check rules --lint-fatal deploy/alerts.yaml
	$(PROMTOOL) test rules tests/data/alerts.yaml

# From Debian's package, unpacked and not installed. conda-forge's has no promtool.
$(PROMTOOL):
	mkdir -p build/prometheus
	cd build/prometheus && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb .

$(LWS_CRD):
	curl --fail --location --create-dirs --output $@ \
		https://github.com/kubernetes-sigs/lws/raw/v0.9.0/config/crd/bases/leaderworkerset.x-k8s.io_leaderworkersets.yaml

$(LINTERS):
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge actionlint shellcheck

model-cache: install
	$(BIN)/python -m tests.support.model_cache

# The trace records what the engines launch, for `make kernels` and `make contract`.
test: mooncake
	$(MAKE) --jobs 2 lint model-cache
	rm -rf $(TRACE)
	$(BIN)/pytest tests/ut $(PARALLEL) --durations 10
	VLLM_ASCEND_SIM_TRACE=$(abspath $(TRACE)) $(BIN)/pytest tests/e2e $(PARALLEL) --durations 20

nightly: export VLLM_ASCEND_SIM_RACES := 1
nightly: mooncake
	rm -rf $(NIGHTLY_TRACE)
	$(BIN)/pytest tests/ut/kernels $(PARALLEL)
	$(BIN)/pytest tests/ut -m nightly $(PARALLEL)
	VLLM_ASCEND_SIM_TRACE=$(abspath $(NIGHTLY_TRACE)) $(BIN)/pytest tests/e2e -m nightly $(PARALLEL) --durations 20
	$(BIN)/python -m tools.kernel_check --trace $(NIGHTLY_TRACE)
	$(BIN)/python -m tools.contract --trace $(NIGHTLY_TRACE) --only calls aten

kernels: install
	$(BIN)/python -m tools.kernel_check

contract: install
	$(BIN)/python -m tools.contract

bench: install
	$(BIN)/python -m tools.bench $(ARGS)

seams: install
	$(BIN)/python -m tools.seams

constraints: install
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable > constraints.txt
