# Every target installs what it needs. Set VENV to a Python environment of your own to use that as it is.
VENV ?= .venv
TORCH ?= newest
CUDA_TORCH ?= newest
CUDA_VENV ?= .venv-cuda-$(CUDA_TORCH)
STACK_VENV ?= .venv-stack
PEERS_TORCH ?= 2.11
PEERS_VENV ?= .venv-peers-$(PEERS_TORCH)
WHEEL_VENV ?= .venv-wheel
BUILD ?= build
DIST ?= dist
TESTS ?= tests
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)
# How many states of each function clang-tidy's analyser explores. Fewer take less time.
TIDY_NODES ?= 225000

SHELL := bash
.SHELLFLAGS := -o pipefail -c
venv := $(abspath $(VENV))
python := $(venv)/bin/python
cuda_python := $(abspath $(CUDA_VENV))/bin/python
export PATH := $(venv)/bin:$(PATH)

# $(call configure,FOLDER), and $(call using,FOLDER), which makes that build the product for the command after it.
configure = cmake -S . -B $(1) -G Ninja -DOFF_TESTS=ON -DPython_EXECUTABLE=$(python) --log-level=WARNING $(CMAKE_FLAGS)
using = OFFPLAN_BUILD="$(abspath $(1))" PYTHONPATH="$(abspath $(1))/python" \
        PATH="$(abspath $(1))/python/offplan/bin:$$PATH"
ctest = ctest --test-dir $(1) --parallel $(JOBS) --output-on-failure --no-tests=error
files = git ls-files --cached --others --exclude-standard -z $(1) | xargs -0r

.PHONY: all environment configure demo test test-c test-python test-cuda test-frameworks test-packaging test-peers \
        test-stack lint sanitize sanitize-address sanitize-thread wheel
.NOTPARALLEL:

all: configure
	cmake --build $(BUILD) --parallel $(JOBS)

environment:
	@scripts/system-packages build
	@scripts/environment $(venv) $(TORCH) test

configure: environment
	$(call configure,$(BUILD))

demo: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target offprof offplan off_native
	$(call using,$(BUILD)) $(python) examples/demo.py

test: test-c test-python test-frameworks

test-c: all
	$(call ctest,$(BUILD))

test-python: all
	@scripts/system-packages browser
	$(call using,$(BUILD)) $(python) -m pytest -n $(JOBS) -m 'not packaging and not frameworks and not cuda and not stack' $(TESTS)

test-cuda: all
	@scripts/environment $(CUDA_VENV) cuda-$(CUDA_TORCH) test frameworks
	$(call using,$(BUILD)) $(BUILD)/tests/drygpu/drygpu --values $(cuda_python) -m pytest -n $(JOBS) \
	    -m 'not peers' $(TESTS)

test-frameworks: all
	@scripts/environment $(venv) $(TORCH) frameworks users
	$(call using,$(BUILD)) $(python) -m pytest -n $(JOBS) -m frameworks tests/python

# These two get environments of their own, since the frameworks import their libraries wherever those are installed.
test-stack: all
	@scripts/environment $(STACK_VENV) $(TORCH) test stack
	$(call using,$(BUILD)) $(abspath $(STACK_VENV))/bin/python -m pytest -n $(JOBS) -m stack tests/python/test_stacks.py

test-peers: all
	@scripts/environment $(PEERS_VENV) cuda-$(PEERS_TORCH) test peers
	$(call using,$(BUILD)) $(BUILD)/tests/drygpu/drygpu --values $(abspath $(PEERS_VENV))/bin/python -m pytest \
	    -m peers tests/bench

test-packaging: all
	$(call using,$(BUILD)) WHEEL_VENV=$(abspath $(WHEEL_VENV)) $(python) -m pytest -m packaging tests/cli

# clang-tidy gets one file at a time: given several, its analyser misreads va_start in all but the first.
lint: configure
	@scripts/system-packages lint
	@scripts/environment $(venv) $(TORCH) lint
	$(call files,'*.c' '*.h' '*.cpp') clang-format --dry-run --Werror
	$(call files,'*.c' '*.h' '*.cpp') $(python) scripts/check_includes.py
	PYTHONPATH=runtime/python lint-imports --no-cache
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(call files,'*.lua') luacheck --quiet --no-color
	$(python) -m mypy
	$(call files,'*.c') -n 1 -P $(JOBS) clang-tidy -p $(BUILD) --quiet --extra-arg=-fno-caret-diagnostics \
	    $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(TIDY_NODES))

sanitize: sanitize-address sanitize-thread

sanitize-address: environment
	$(call configure,$(BUILD)-address) -DOFF_SANITIZE=address,undefined
	cmake --build $(BUILD)-address --parallel $(JOBS)
	$(call ctest,$(BUILD)-address)
	$(call using,$(BUILD)-address) $(python) -m pytest -n $(JOBS) -m 'not packaging' tests/cli

sanitize-thread: environment
	$(call configure,$(BUILD)-thread) -DOFF_SANITIZE=thread
	cmake --build $(BUILD)-thread --parallel $(JOBS)
	$(call ctest,$(BUILD)-thread) --label-exclude one-thread

# Needs clang with its runtime libraries (Debian: clang and libclang-rt-dev). Findings land in $(BUILD)-fuzz.
.PHONY: fuzz
FUZZERS ?= options plan profile_file profile_rows
FUZZ_SECONDS ?= 60
fuzz: environment
	@scripts/system-packages fuzz
	$(call configure,$(BUILD)-fuzz) -DCMAKE_C_COMPILER=clang -DOFF_SANITIZE=address,undefined,fuzzer-no-link
	cmake --build $(BUILD)-fuzz --parallel $(JOBS) --target off_fuzzers
	cd $(BUILD)-fuzz && for name in $(FUZZERS); do mkdir -p corpus/$$name && \
	    tests/fuzz/fuzz_$$name -max_total_time=$(FUZZ_SECONDS) -timeout=20 -len_control=10 -artifact_prefix=$$name- \
	        corpus/$$name "$(CURDIR)/tests/fuzz/corpus/$$name" || exit; done

# auditwheel puts Lua, SQLite and Jansson into the wheel, and tags it with the oldest C library that it works with.
wheel: tools := $(abspath $(WHEEL_VENV))/bin
wheel:
	@scripts/system-packages build
	@scripts/environment $(WHEEL_VENV) none wheel
	plain=$$(mktemp -d) && trap 'rm -rf "$$plain"' EXIT && export PATH="$(tools):$$PATH" && \
	    python -m build --wheel --outdir "$$plain" && auditwheel repair --wheel-dir "$(DIST)" "$$plain"/*.whl
