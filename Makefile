# SPDX-License-Identifier: Apache-2.0
PYTHON ?= python3
TORCH ?= $(shell grep ^torch== hack/image/cuda.txt)
# The command that starts the benchmark's peer.
VLLM ?= vllm serve
FILTER ?=
export FILTER
# How many processes run the tests that need no cluster, and how many test clusters run side by side.
WORKERS ?= 2
CLUSTERS ?= 3
# The environment is installed with no bytecode, so that Python compiles only what is imported, and only once.
unexport PYTHONDONTWRITEBYTECODE

INSTALLED := .venv/.installed
PYTEST := env OMP_NUM_THREADS=1 .venv/bin/pytest
BY_FILE := --dist=loadfile --max-worker-restart=0
# At a low priority, a test can wait for a core for longer than the usual timeout.
PATIENT = $(if $(LOW_PRIORITY),--timeout=3000)
COMPILE_TESTS := tests/kernels/test_architectures.py
# For the targets that use the Python at hand, where the project need not be installed.
FROM_SOURCE := PYTHONPATH="$(CURDIR)/crds:$(CURDIR)/engine:$(CURDIR)/kernels:$(CURDIR)/operator$${PYTHONPATH:+:$$PYTHONPATH}"
BENCH := $(FROM_SOURCE) $(PYTHON) -m benchmarks
FROM_BUNDLE = HOSTLER_CLUSTER_BUNDLE='$(BUNDLE)' HF_HUB_CACHE='$(abspath $(BUNDLE))/models' HF_HUB_OFFLINE=1

.PHONY: help demo test test-with-deadlines test-without-deadlines cluster-images test-local test-cluster test-kernels test-compile check lint \
  soak soak-engine soak-qualification fuzz bench-limits bench-streams bench-fairness bench-grammars test-tool-calls test-agents \
  test-layouts test-families test-published bench-fleet bench-routing bench-gateway test-vllm test-vllm-gpu test-exllamav3 test-producers test-fp8 test-gpu cuda-image gpu-bundle \
  test-producers-gpu test-gpu-pod test-gpu-miniatures test-upgrade sanitize bench bench-families bench-agent bench-load bench-gates \
  bench-targets bench-sweep bench-traffic bench-speculation bench-volta test-volta test-gpu-tune \
  test-kernel-edges

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/make \1	\2/p' Makefile | expand -t 16

demo: $(INSTALLED) ## Deploy a small model, stream an answer, and clean up
	@hack/demo

test: ## Run the linters and every test that needs no GPU
	$(MAKE) --no-print-directory --jobs --keep-going test-with-deadlines test-without-deadlines

# These take the time that the others leave. One at a time, they last into the local tests, which often wait.
test-without-deadlines: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs=1 --keep-going LOW_PRIORITY='nice -n 10' lint test-compile test-kernels

# One suite after the other, since each would make the other miss its deadlines.
test-with-deadlines: $(INSTALLED) cluster-images
	$(MAKE) --no-print-directory --jobs=1 --keep-going test-cluster test-local

cluster-images:
	$(PYTHON) -m hack.testcluster prepare

test-local: $(INSTALLED)
	$(PYTEST) $(BY_FILE) --numprocesses=$(WORKERS) --no-loadscope-reorder -ra --durations=10 \
	  --ignore=tests/cluster --ignore=tests/kernels

test-cluster: $(INSTALLED)
	$(PYTEST) $(BY_FILE) --numprocesses=$(CLUSTERS) --no-loadscope-reorder -ra --durations=10 tests/cluster

test-kernels: $(INSTALLED)
	$(LOW_PRIORITY) $(PYTEST) $(PATIENT) -ra tests/kernels --ignore=$(COMPILE_TESTS)

test-compile: $(INSTALLED)
	$(LOW_PRIORITY) .venv/bin/pytest $(PATIENT) -ra $(COMPILE_TESTS)

check: lint ## Run the linters and the quick tests
	$(PYTEST) $(BY_FILE) --numprocesses=$(WORKERS) -q -m 'not (gpu or slow or cluster)'

lint: $(INSTALLED) ## Run the linters
	$(LOW_PRIORITY) hack/lint

test-upgrade: $(INSTALLED) ## Upgrade the operator under traffic from the commit REF, by default that of 0.1.0
	HOSTLER_UPGRADE_FROM='$(REF)' .venv/bin/pytest -s tests/cluster/check_upgrade.py

soak: $(INSTALLED) ## Run traffic under faults on the test cluster for an hour; takes SEED, MINUTES and FILTER
	OMP_NUM_THREADS=1 .venv/bin/pytest -s -k '$(FILTER)' tests/cluster/soak_faults.py tests/cluster/soak_gateway.py

soak-engine: ## Run traffic on one engine for 5 minutes, on a GPU if there is one, in the Python at hand
	$(FROM_SOURCE) $(PYTHON) -m pytest -rP --show-capture=stdout tests/soak/soak_engine.py \
	  -m '$(if $(shell command -v nvidia-smi),,not gpu)'

soak-qualification: $(INSTALLED) ## Qualify one model twenty times on the test cluster
	.venv/bin/pytest -s tests/cluster/soak_qualification.py

fuzz: $(INSTALLED) ## Run the fuzz tests 30 times longer from a new seed, and try random manifests on a real API server
	HOSTLER_FUZZ=30 OMP_NUM_THREADS=1 .venv/bin/pytest -s --timeout=3600 tests/*/*/test_fuzz*.py \
	  tests/operator/test_store_mocks.py tests/operator/input/check_api_server.py

bench-limits: $(INSTALLED) ## Measure what large and refused requests cost the HTTP server
	.venv/bin/pytest -s tests/engine/server/bench_limits.py

bench-streams: $(INSTALLED) ## Measure the gaps between many streams' tokens, over a simulated GPU
	.venv/bin/pytest -s tests/engine/bench_streams.py

bench-fairness: $(INSTALLED) ## Measure what one request waits for others, and the scheduler's step
	.venv/bin/pytest -s tests/engine/bench_fairness.py

test-layouts: $(INSTALLED) ## Compare every family under every parallel layout with one process
	OMP_NUM_THREADS=1 .venv/bin/pytest tests/engine/distributed/matrix.py

test-families: $(INSTALLED) ## Run the gates on a tiny model of every family
	OMP_NUM_THREADS=1 .venv/bin/pytest tests/operator/qualify/test_families.py tests/operator/qualify/check_families.py

test-published: $(INSTALLED) ## Compare all of granite-3.1-1b, or the model HOSTLER_CHECK_MODEL, with transformers
	.venv/bin/pytest -s tests/engine/models/check_published_model.py

test-gpu-miniatures: $(INSTALLED) ## Try the runs that judge the families, speed and the tuner on a GPU, in miniature on a CPU
	OMP_NUM_THREADS=1 .venv/bin/pytest tests/engine/models/check_gpu_runs.py tests/benchmarks/check_whole_runs.py \
	  tests/engine/models/check_posed_runs.py tests/engine/models/check_stages.py tests/gpu/check_tune.py

bench-grammars: $(INSTALLED) ## Measure what the grammars of tool calls cost the server and the core
	.venv/bin/pytest -s tests/engine/server/bench_grammars.py

test-tool-calls: $(INSTALLED) ## Check that granite-3.1-1b's unforced calls fit their schemas
	.venv/bin/pytest -s tests/engine/server/check_tool_calls.py

bench-fleet: $(INSTALLED) ## Measure the operator with 50 and 500 deployments, against a real API server
	.venv/bin/pytest -s tests/scale/bench_fleet.py

bench-routing: $(INSTALLED) ## Measure the prefix hit rate on three replicas, with routers and without
	.venv/bin/pytest -s tests/cluster/bench_routing.py

bench-traffic: $(INSTALLED) ## Count the collectives and bytes of one GLM-5.2 rank at full size, with no GPU
	.venv/bin/python -m benchmarks.traffic

bench-gateway: $(INSTALLED) ## Measure one gateway under 1,000 streams, beside the same load with none
	.venv/bin/python -m benchmarks.gateway $$FLAGS

test-vllm: $(INSTALLED) ## Check the rendered arguments against vLLM's parser; downloads 300 MB
	hack/check-vllm

# The quantizers are installed into build/, unless HOSTLER_PRODUCERS_PYTHON names a Python that has them.
PRODUCERS := $(if $(HOSTLER_PRODUCERS_PYTHON),,build/producers/installed)
WITH_PRODUCERS := HOSTLER_PRODUCERS_PYTHON='$(or $(HOSTLER_PRODUCERS_PYTHON),build/producers/bin/python)'

build/producers/installed:
	$(PYTHON) -m venv build/producers
	build/producers/bin/pip install llmcompressor==0.15.0 auto-round==0.16.1 nvidia-modelopt==0.49.0 zstandard
	build/producers/bin/pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
	touch $@

test-producers: $(INSTALLED) $(PRODUCERS) ## Load what llm-compressor and other tools quantize; installs them into build/
	$(WITH_PRODUCERS) .venv/bin/pytest -s tests/engine/worker/check_producers.py

test-producers-gpu: $(PRODUCERS) ## Serve what those tools quantize through the gates, on a GPU, in the Python at hand; takes FILTER
	$(WITH_PRODUCERS) $(FROM_SOURCE) $(PYTHON) -m pytest -rP --show-capture=stdout -m gpu -k "$$FILTER" \
	  tests/gpu/check_produced_models.py

test-fp8: $(PRODUCERS) ## Compare FP8 activations with llm-compressor's own, on a GPU or a CPU, in the Python at hand
	$(WITH_PRODUCERS) $(FROM_SOURCE) $(PYTHON) -m pytest -rP --show-capture=stdout tests/engine/worker/check_fp8_activations.py

test-agents: $(INSTALLED) ## Run Claude Code, Codex, OpenCode and LangChain against the server; needs npm
	hack/check-agents

test-vllm-gpu: ## Start real vLLM from rendered arguments, on a GPU, in the Python at hand
	$(FROM_SOURCE) $(PYTHON) -m pytest -rP -m gpu tests/vllm/check_on_gpu.py

test-exllamav3: ## Have exllamav3's kernels read what we quantize, on a GPU, in the Python at hand
	$(FROM_SOURCE) $(PYTHON) -m pytest -rP --show-capture=stdout -m gpu tests/gpu/check_exllamav3.py

test-gpu: ## Run the GPU tests in the Python at hand; FILTER is a pytest -k expression
	$(FROM_SOURCE) $(PYTHON) -m pytest -rP --show-capture=stdout -m gpu -k "$$FILTER" \
	  tests/gpu tests/kernels tests/engine/core tests/engine/models tests/engine/worker

test-kernel-edges: ## Check sampling, stream-K and the quantized cache's kernels at their edges, on a GPU or a CPU
	$(FROM_SOURCE) $(PYTHON) -m pytest -q tests/kernels/check_edges.py

test-gpu-tune: ## Judge `hostler tune` on a GPU, in the Python at hand; it resumes from build/tune, and takes FILTER
	$(FROM_SOURCE) $(PYTHON) -m pytest -s --timeout=0 -m gpu -k "$$FILTER" tests/gpu/check_tune.py

cuda-image: ## Build the CUDA image, whose last step checks that the engine imports and NVRTC compiles
	$(PYTHON) -m hack.testcluster build cuda

gpu-bundle: $(INSTALLED) ## Write into the folder BUNDLE all that test-gpu-pod needs on a machine with no network
	hack/cluster bundle '$(or $(BUNDLE),$(error Name a folder, as in: make gpu-bundle BUNDLE=/var/tmp/bundle))'
	HF_HUB_CACHE='$(BUNDLE)/models' .venv/bin/python -c 'from tests.support.models import smollm2; smollm2()'

test-gpu-pod: $(if $(BUNDLE),,$(INSTALLED)) ## Serve from a pod on this machine's GPU; with BUNDLE, in the Python at hand
	$(if $(BUNDLE),$(FROM_BUNDLE) $(FROM_SOURCE) $(PYTHON),.venv/bin/python) -m pytest -rP --show-capture=stdout \
	  --durations=0 -k "$$FILTER" tests/gpu/check_pod.py

sanitize: sanitize-memcheck sanitize-racecheck ## Run the CUDA kernels' GPU tests under compute-sanitizer

# Racecheck itself faults in the tests that also run cuBLAS, so it has tests of its own.
SANITIZED_memcheck := (test_races or warpgroup or mma or exl3 or qpn or volta or each_ring or thin or radix or delta or read-few \
  or stream_k or test_stages or sorts_by_itself) and not (real_sizes or bit_for_bit)
SANITIZED_racecheck := test_races

sanitize-%:
	$(FROM_SOURCE) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $* --error-exitcode 1 \
	  --report-api-errors no $(foreach file,$(shell find kernels -name "*.cu"),--kernel-name kne=$(basename $(notdir $(file)))) \
	  $(PYTHON) -m pytest -q -m gpu tests/kernels -k '$(SANITIZED_$*)'

bench: ## Run the benchmark in the Python at hand; FILTER names cases or rows, and FLAGS can be --help
	$(BENCH) $$FILTER $$FLAGS

bench-targets: ## Judge four cases against their targets beside vLLM on a GPU; takes VLLM, FILTER and FLAGS
	$(BENCH) targets $$FILTER --vllm '$(VLLM)' --out build/targets.json $$FLAGS

bench-sweep: ## Look for cliffs over batch sizes and prompt lengths, and count kernels; takes FILTER and FLAGS
	$(BENCH) targets sweep kernels $$FILTER --out build/sweep.json $$FLAGS

bench-families: ## Judge the families beside vLLM on a GPU; takes VLLM, FILTER and FLAGS
	$(BENCH) families $$FILTER --vllm '$(VLLM)' --out build/families.json $$FLAGS

bench-speculation: ## Judge speculation on a GPU, in the Python at hand; FLAGS can be --help
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.speculation $$FLAGS

bench-agent: ## Run the agent trace on a GPU, in the Python at hand; FILTER names the case
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.agent $$FILTER

bench-load: ## Time the load of checkpoints on a GPU, in the Python at hand; FLAGS can be --help
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.load $$FLAGS

build/nvdisasm/bin/nvdisasm:
	micromamba create --quiet --yes --prefix '$(CURDIR)/build/nvdisasm' --channel conda-forge 'cuda-nvdisasm=12.*'

bench-volta: $(INSTALLED) build/nvdisasm/bin/nvdisasm ## Count the bytes and instructions for a weight on sm_70, with no GPU
	.venv/bin/python -m tests.kernels.bench_volta build/nvdisasm/bin/nvdisasm

test-volta: $(INSTALLED) ## Give a V100's routes every small case, and whole small models, with no GPU
	HOSTLER_POSE=sm_70 .venv/bin/pytest -q tests/kernels/test_routes.py -k 'in_the_interpreter and float16'
	.venv/bin/pytest -q tests/engine/models/check_volta.py

bench-gates: ## Judge damaged and unchanged models on a GPU, in the Python at hand; FILTER names damage
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.gates "$$FILTER"

$(INSTALLED): pyproject.toml hack/image/engine.txt hack/image/cuda.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 12) else \
	  "Hostler needs Python 3.11 or 3.12. Name one, as in: make PYTHON=python3.12")'
	@echo "Installing Hostler, $(TORCH) and the development tools into .venv/ (a few GB)."
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --upgrade pip
	.venv/bin/pip install --quiet --no-compile '$(TORCH)'
	@# The rest is at the images' versions. A CUDA build of torch brings its own Triton, and a CPU build gets theirs.
	.venv/bin/pip install --quiet --no-compile --editable '.[engine,dev]' --constraint hack/image/engine.txt \
	  "$$(.venv/bin/pip freeze | grep '^triton==' || grep '^triton==' hack/image/cuda.txt); sys_platform == 'linux'"
	@# The tests read its published chat templates, and never import it.
	.venv/bin/pip install --quiet --no-compile --no-deps trl==1.21.0
	@# Outside make, Python may be forbidden to write bytecode, and each process would compile all this anew.
	.venv/bin/python -m compileall -q crds engine kernels operator
	.venv/bin/python -c 'import fastapi, kopf, kubernetes, openai, pytest, transformers.modeling_utils'
	touch $@
