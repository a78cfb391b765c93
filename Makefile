PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BENCH_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
LARGER_MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
AGAINST ?= 28c066f
PEERS ?= $(HOME)/.cache/tokenwire/peers
VERSIONS ?= oldest newest
# The rest of the contract suite builds models of its own.
HYBRID_TESTS := tests/contract $(patsubst %,--ignore tests/contract/test_%.py,adapters fine_tunes parity rope_scaling)
# The Python of a GPU host, for test-gpu-kit.
HOST_PYTHON ?= python3.12
# The processes of a test suite. With 0, pytest's own runs the tests.
WORKERS ?= 2
# More flags for the server, pytest or the benchmark.
ARGS ?=

BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS)
FAMILY_MODELS := $(addprefix $(PEERS)/models/random-,gemma3-270m qwen3.5-0.8b qwen3-moe-1b)
PROTOS := $(wildcard protos/tokenwire/v1/*.proto)
RELEASED := protos/released.binpb
PROTOC := .build/protoc/bin/python -m grpc_tools.protoc -Iprotos
python_stubs = $(PROTOC) --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS)
GO := examples/go
TS := examples/typescript
# Those of the programs $(1) that are not on PATH.
missing = $(strip $(foreach program,$(1),$(if $(shell command -v $(program)),,$(program))))
GO_MISSING := $(call missing,protoc-gen-go protoc-gen-go-grpc)
TS_MISSING := $(call missing,npm)

.PHONY: help run test test-families test-hybrid test-kernels soak lint format bench bench-paths bench-adapters bench-memory clean
.PHONY: test-clients test-gpu test-gpu-kernels test-image test-versions gpu-kit gpu-check test-gpu-check test-gpu-kit
.PHONY: test-ray test-kubernetes bench-ray test-tasks bench-features bench-rollouts bench-real-work
.PHONY: bench-engine stubs stubs-python check-stubs check-breaking baseline example-go example-ts

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' Makefile

run: .venv/.server ## serve MODEL on 127.0.0.1:50051
	@$(BIN)/tokenwire-server --model "$(MODEL)" $(ARGS)

test: .build/kernels/.ready ## run the tests
	$(PYTEST) --dist loadfile $(ARGS)

test-families: .build/kernels/.ready ## check every model family, and its LoRAs, against transformers
	$(PYTEST) tests/families $(ARGS)

test-hybrid: .build/kernels/.ready ## run the contract suite on a model with recurrent state
	TEST_MODEL=hybrid $(PYTEST) --dist loadfile $(HYBRID_TESTS) $(ARGS)

test-clients: .build/kernels/.ready .build/clients/.ready .build/codex/.ready ## run LiteLLM, LangChain, Codex and other clients against a server
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/third_party $(ARGS)

test-tasks: .build/kernels/.ready .build/references/.ready ## check Classify, Embed and `tokenwire eval` against their libraries
	PYTHONPATH=$(CURDIR)/.build/references $(PYTEST) --dist loadfile tests/tasks $(ARGS)

test-ray: .build/kernels/.ready .venv/.ray ## check Ray Data and Ray Serve on two nodes, each in a network namespace
	scripts/isolate $(BIN)/pytest tests/ray $(ARGS)

test-kubernetes: .venv/.dev ## apply the manifests to an API server; needs etcd, kube-apiserver and kubectl
	scripts/isolate $(BIN)/pytest tests/kubernetes $(ARGS)

test-kernels: ## check the NEON and AVX-512 kernels under emulation; see tests/kernels/run
	tests/kernels/run

test-gpu-kernels: .venv/.dev ## check the GPU path without a GPU: interpreted, and compiled ahead of time
	TEST_GPU=simulated $(PYTEST) --dist loadfile tests/gpu $(ARGS)

# -v names each test as it ends, so that a run that is cut short still shows what failed.
test-gpu: ## run the GPU tests and the contract suite on CUDA
	TEST_GPU=cuda OMP_NUM_THREADS=1 PYTHON=$(PYTHON) scripts/gpu_python -m pytest -v --numprocesses 6 --dist loadfile \
		tests/contract tests/gpu --ignore tests/gpu/test_compiling.py $(ARGS)

gpu-check: ## on a GPU, measure an 8B QLoRA and its bfloat16 model beside vLLM, within 9 minutes
	PYTHON=$(PYTHON) scripts/gpu_python -m benchmarks.gpu $(ARGS)

gpu-kit: ## pack what a GPU host without a network lacks, vLLM included, into .build/gpu-kit
	$(PYTHON) -m scripts.gpu_check.kit $(ARGS)

test-gpu-check: .venv/.dev ## rehearse gpu-check and test-gpu on the CPU, with a GPU host's packages and no vLLM
	$(BIN)/python -m scripts.gpu_check.rehearsal

test-gpu-kit: .build/gpu-host/.ready ## after gpu-kit, rehearse it with a GPU host's versions, and run vLLM on a null driver
	.build/gpu-host/bin/python -m scripts.gpu_check.kit_rehearsal

test-versions: $(VERSIONS:%=.build/%/.ready) ## run the contract and GPU tests on the oldest and the newest dependencies
	for versions in $(VERSIONS); do \
		pytest="env OMP_NUM_THREADS=1 .build/$$versions/bin/pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)"; \
		$$pytest tests/contract && TEST_GPU=simulated $$pytest tests/gpu || exit; \
	done

test-image: ## as root, run the Dockerfile's commands in a Debian root and serve the model in FOLDER from there
	$(PYTHON) -m scripts.image "$(or $(FOLDER),$(error set FOLDER to a model's folder))" $(ARGS)

soak: .venv/.dev ## run BENCH_MODEL for 20 minutes: at 4 times its capacity, then shared by two keys
	$(BIN)/python -m tests.soak --model "$(BENCH_MODEL)" $(ARGS)

lint: .venv/.dev check-stubs check-breaking ## check style, types, imports, the Dockerfile, the proto and its stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=client:server $(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos

format: .venv/.dev ## format the Python and the proto
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/buf format --write protos

stubs: stubs-python ## regenerate the Python stubs, and Go's and TypeScript's if their tools are here
	@$(if $(GO_MISSING),echo "Skipped the Go stubs. Not on PATH: $(GO_MISSING)",$(MAKE) $(GO)/gen/.ready)
	@$(if $(TS_MISSING),echo "Skipped the TypeScript stubs. Not on PATH: $(TS_MISSING)",$(MAKE) $(TS)/src/gen/.ready)

stubs-python: .build/protoc/.ready ## regenerate the Python stubs alone
	$(call python_stubs,client)

check-stubs: .build/protoc/.ready ## fail if the stubs differ from the proto
	rm -rf .build/stubs && mkdir .build/stubs
	$(call python_stubs,.build/stubs)
	diff -r -x __init__.py -x __pycache__ .build/stubs/tokenwire/v1 client/tokenwire/v1

check-breaking: .venv/.dev ## fail if the proto breaks clients of the last release
	$(BIN)/buf breaking protos --against $(RELEASED)

baseline: .venv/.dev ## at a release, record the proto for check-breaking
	$(BIN)/buf build protos --exclude-source-info --output $(RELEASED)

example-go: .build/go/client ## build the Go client

example-ts: $(TS)/dist/main.js ## build the TypeScript client

bench: .venv/.bench $(PEERS)/site/.ready $(FAMILY_MODELS:%=%/tokenizer.json) ## measure BENCH_MODEL beside llama.cpp and OpenVINO GenAI
	benchmarks/prepare_peers "$(PEERS)" "$(BENCH_MODEL)"
	benchmarks/prepare_peers "$(PEERS)" "$(LARGER_MODEL)" 4 q4_k_m
	for model in $(FAMILY_MODELS); do benchmarks/prepare_peers "$(PEERS)" "$$model" gguf || exit; done
	$(BIN)/python -m benchmarks --model "$(BENCH_MODEL)" --larger-model "$(LARGER_MODEL)" \
		--peers "$(PEERS)" --out .build/bench $(ARGS)

bench-real-work: .venv/.bench ## train five small LoRAs, and measure them at their tasks beside llama.cpp
	benchmarks/prepare_peers "$(PEERS)"
	$(BIN)/python -m benchmarks.real_work --peers "$(PEERS)" --out .build/bench $(ARGS)

bench-paths: .venv/.server ## measure the native runner beside the torch runner and generate
	$(BIN)/python -m benchmarks.paths --model "$(BENCH_MODEL)" $(ARGS)

bench-adapters: .venv/.server ## measure a batch over 8 adapters beside the base alone
	$(BIN)/python -m benchmarks.adapters --model "$(BENCH_MODEL)" $(ARGS)

bench-features: .venv/.server $(PEERS)/site/.ready ## measure every feature through every interface, beside a peer
	$(BIN)/python -m benchmarks.features --peers "$(PEERS)" --out .build/bench $(ARGS)

bench-engine: .venv/.dev ## measure the Python around a model, beside the commit AGAINST and on a simulated device
	$(BIN)/python -m benchmarks.engine --model "$(BENCH_MODEL)" --against "$(AGAINST)" $(ARGS)

bench-rollouts: .venv/.dev ## train BENCH_MODEL with GRPO, and measure its rollouts beside TRL's own generate
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -m benchmarks.rollouts --model "$(BENCH_MODEL)" $(ARGS)

bench-ray: .venv/.ray ## measure Ray Data on one node and on two, and Ray Serve beside direct gRPC
	$(BIN)/hf download --quiet "$(BENCH_MODEL)" --exclude 'onnx/*' --exclude 'runs/*'
	scripts/isolate $(BIN)/python -m benchmarks.ray_cluster --model "$(BENCH_MODEL)" $(ARGS)

bench-memory: .venv/.server ## measure start-up and peak memory for a random 8B QLoRA; needs 6 GB of disk
	$(BIN)/python -m benchmarks.memory $(ARGS)

clean: ## remove the environments and build products
	rm -rf .venv .build build dist *.egg-info $(GO)/gen $(TS)/src/gen $(TS)/dist $(TS)/node_modules

.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	@echo "Installing torch into .venv; this happens once."
	$(PYTHON) -m venv .venv
	scripts/install_torch .venv
	@touch $@

.venv/.server: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e '.[server]'
	@touch $@

.venv/.dev: .venv/.server
	$(BIN)/pip install -q -e '.[server,otel,dev]'
	@touch $@

.venv/.ray: .venv/.server
	$(BIN)/pip install -q -e '.[server,ray]'
	@touch $@

.venv/.bench: .venv/.server
	$(BIN)/pip install -q -e '.[server,bench]'
	@touch $@

# Compiled once and ahead, or on a slow machine the first test's wait for its server could run out.
.build/kernels/.ready: .venv/.dev $(shell find server/tokenwire_server/runners/cpu/csrc -type f)
	TOKENWIRE_KERNEL_CACHE=$${TOKENWIRE_KERNEL_CACHE:-$(@D)} $(BIN)/python -c \
		'from tokenwire_server.runners.cpu import build; build.library_path(build.best_flags())'
	@mkdir -p $(@D) && touch $@

$(PEERS)/models/%/tokenizer.json: | .venv/.bench
	$(BIN)/python -m benchmarks.random_models "$(@D)" HuggingFaceTB/SmolLM2-135M-Instruct

.build/protoc/.ready: pyproject.toml
	$(PYTHON) -m venv .build/protoc
	.build/protoc/bin/pip install -q 'pip>=25.1'
	.build/protoc/bin/pip install -q --group protoc
	@touch $@

.build/references/.ready: GROUP := references
$(PEERS)/site/.ready: GROUP := peers
.build/references/.ready $(PEERS)/site/.ready: .build/protoc/.ready
	rm -rf $(@D)
	.build/protoc/bin/pip install -q --no-compile --no-deps --target $(@D) --group $(GROUP)
	@touch $@

# guidellm depends on torch, and pip alone would take a CUDA build. The jobs import little of what is
# installed, so Python compiles that and pip nothing.
.build/clients/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	PIP_COMPILE=0 scripts/install_torch $(@D) cpu
	$(@D)/bin/pip install -q 'pip>=25.1'
	$(@D)/bin/pip install -q --no-compile --group clients
	@touch $@

.build/codex/.ready:
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --silent @openai/codex@0.177.4
	@touch $@

# What the kit brings is removed, in case that a host's package pulled it in.
.build/gpu-host/.ready: $(wildcard scripts/gpu_check/*.txt)
	$(HOST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q -r scripts/gpu_check/host.txt -r scripts/gpu_check/peer_host.txt
	$(@D)/bin/pip uninstall -qq --yes -r scripts/gpu_check/site.txt -r scripts/gpu_check/peer.txt
	@touch $@

.build/oldest/.ready .build/newest/.ready: pyproject.toml
	PYTHON=$(PYTHON) scripts/install_versions $(@D) $(notdir $(@D))
	@touch $@

$(GO)/gen/.ready: $(PROTOS) .build/protoc/.ready
	rm -rf $(@D) && mkdir $(@D)
	$(PROTOC) --go_out=paths=source_relative:$(@D) --go-grpc_out=paths=source_relative:$(@D) $(PROTOS)
	@touch $@

.build/go/client: $(GO)/gen/.ready $(GO)/go.mod $(wildcard $(GO)/*.go) scripts/build_go_example
	scripts/build_go_example
	@touch $@

# For google/rpc/*.proto. Google's npm package of them is over 100 MB.
.build/googleapis/.ready: .build/protoc/.ready
	.build/protoc/bin/pip install -q --upgrade --no-deps --target $(@D) 'googleapis-common-protos>=1.66'
	@touch $@

$(TS)/node_modules/.ready: $(TS)/package-lock.json
	cd $(TS) && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

$(TS)/src/gen/.ready: $(PROTOS) .build/googleapis/.ready $(TS)/node_modules/.ready
	rm -rf $(@D) && mkdir $(@D)
	$(PROTOC) -I.build/googleapis --plugin=$(TS)/node_modules/.bin/protoc-gen-ts_proto --ts_proto_out=$(@D) \
		--ts_proto_opt=outputServices=grpc-js,importSuffix=.js \
		$(PROTOS) google/rpc/status.proto google/rpc/error_details.proto
	@touch $@

$(TS)/dist/main.js: $(TS)/src/gen/.ready $(TS)/tsconfig.json $(wildcard $(TS)/src/*.ts)
	cd $(TS) && npm run --silent build
	@touch $@
