PYTHON ?= python3
LOWEST_PYTHON ?= python3.12
VLLM ?= .vllm
BIN := .venv/bin
INSTALL = $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would take minutes: it compiles on one core, and the packages' own tests too.
COMPILE = $(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests/' .venv/lib sdk store service worker || true
# Where .ci/install-services puts PostgreSQL, Redis and SeaweedFS.
export PATH := $(CURDIR)/.services/bin:$(PATH)
PROTOS := $(wildcard proto/tinsmith/v1/*.proto)
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto $(PROTOS) \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy --plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
	--python_out=$(1) --mypy_out=quiet:$(1) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) \
	&& find $(1)/tinsmith/v1 -name '*_pb2_grpc.py*' ! -name 'service_*' -delete
TINKER := tinsmith_service/api/tinker/v1
TINKER_PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto proto/$(TINKER)/wire.proto \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy --python_out=$(1) --mypy_out=quiet:$(1)

COMMENTS := tinsmith_service/api/rest/protos.binpb
COMMENTS_PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto $(sort $(PROTOS)) \
	--include_source_info --descriptor_set_out=$(1)/$(COMMENTS)

# Finds what the SDK uses of the standard library that the system $(1) lacks. Reading no other package keeps this quick,
# and makes mypy's other findings unreliable. Its exit code is 2 if it could not check.
MYPY_FOR = found=$$($(BIN)/mypy sdk --platform $(1) --cache-dir .mypy_cache/$(1) --config-file= --no-site-packages \
	--exclude _pb2); [ $$? -lt 2 ] && ! echo "$$found" | grep -E 'error: Module .*has no attribute|name-defined'

.PHONY: setup setup-clients demo test test-slow test-vllm test-windows check-wheels chaos lint format proto proto-check bench bench-gpu rehearse-gpu

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[server,recipes,openenv,retrieval,dev]'
	$(COMPILE)
	touch $@

setup-clients: .venv/.clients

# The cookbook's full dependencies bring the renderers of Tinker's own models, which no tested recipe imports.
# The packages in .venv/apart would change what transformers does in every other test.
.venv/.clients: .venv/.installed
	$(INSTALL) 'lm-eval[api]' aiohttp blobfile chz cloudpickle pillow termcolor pylatexenc
	$(INSTALL) --no-deps tinker-cookbook
	$(INSTALL) --no-deps --upgrade --target .venv/apart/fla fla-core einops
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/apart/transformers-4 \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	$(COMPILE)
	touch $@

demo: setup
	$(BIN)/tinsmith demo $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

test-vllm: setup
	.ci/install-vllm $(VLLM)
	TEST_VLLM=$(abspath $(VLLM))/bin/vllm $(BIN)/pytest -n0 -m '' --timeout=1200 -rP -o testpaths=tests/vllm/served $(ARGS)

test-windows: setup
	.ci/install-windows
	$(BIN)/pytest -n0 -m slow tests/systems/test_windows.py $(ARGS)

# Whether all that a plain install and the math extra need has a wheel. Windows' are installed by .ci/install-windows.
check-wheels: setup
	$(BIN)/pip install --quiet --dry-run --ignore-installed --constraint constraints.txt --only-binary :all: \
		--platform macosx_14_0_arm64 --target build/wheels '.[math]' psutil

chaos: setup
	$(BIN)/python -m tests.chaos $(ARGS)

lint: setup proto-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ruff check --preview --select PLW1514 sdk
	$(BIN)/mypy
	$(call MYPY_FOR,win32)
	$(call MYPY_FOR,darwin)
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

proto: setup
	rm -f sdk/tinsmith/v1/*_pb2*
	$(call PROTOC,sdk)
	$(call TINKER_PROTOC,service)
	$(call COMMENTS_PROTOC,service)

proto-check: setup
	rm -rf build/proto && mkdir -p build/proto/$(dir $(COMMENTS))
	$(call PROTOC,build/proto)
	$(call TINKER_PROTOC,build/proto)
	$(call COMMENTS_PROTOC,build/proto)
	diff -r -x __init__.py -x __pycache__ build/proto/tinsmith/v1 sdk/tinsmith/v1 \
		&& diff -r -x __init__.py -x __pycache__ build/proto/$(TINKER) service/$(TINKER) \
		&& cmp build/proto/$(COMMENTS) service/$(COMMENTS) \
		|| { echo "The generated code is stale: run make proto"; exit 1; }

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)

.venv/lowest/.installed: pyproject.toml
	$(LOWEST_PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/pip install --quiet --editable '.[server]' torch==2.11.0 triton==3.6.0 transformers==5.17.0 \
		peft pytest pytest-timeout pytest-xdist hypothesis psutil
	touch $@

rehearse-gpu: .venv/lowest/.installed
	.venv/lowest/bin/python -m benchmarks.gpu --toy $(ARGS)
