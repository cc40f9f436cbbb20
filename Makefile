# Every target sets up what it needs. The virtual environment and the build stay outside the checkout.
PYTHON ?= python3
WORK ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kiln-dev/$(firstword $(shell echo "$(CURDIR)" | cksum))
VENV ?= $(WORK)/venv
JOBS ?= $(shell nproc)

export PATH := $(VENV)/bin:$(PATH)
# Without bytecode, each of the tests' processes would spend seconds importing PyTorch.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES = $(shell git ls-files '*.cpp' '*.cc' '*.h' '*.hpp' '*.c' '*.cu')
PYTEST = KILN_TEST_BUILDS="$(WORK)/test-builds" MALLOC_PERTURB_=129 OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
	"$(VENV)/bin/pytest" --quiet --numprocesses $(JOBS) --dist worksteal

.PHONY: build build-tests demo test test-cpp test-python test-long sanitize sanitize-gpu lint tidy format benchmark

$(VENV)/.ready: pyproject.toml
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/pip" install --quiet --upgrade "pip>=25.1"
	"$(VENV)/bin/pip" install --quiet --no-compile --group dev
	touch $@

build: $(VENV)/.ready
	"$(VENV)/bin/pip" install --quiet --no-build-isolation --no-deps -Cbuild-dir="$(WORK)/build" -Cinstall.strip=false --editable .

demo: build
	"$(VENV)/bin/python" examples/demo.py

benchmark: build
	"$(VENV)/bin/python" benchmarks/run.py $(ARGS)

test: test-cpp test-python

build-tests: build
	@test -e /usr/include/gtest || test "$$(id -u)" != 0 || { apt-get update -qq && apt-get install -qq libgtest-dev; }
	cmake "$(WORK)/build" -DKILN_TESTS=ON >/dev/null
	cmake --build "$(WORK)/build" --target kiln_tests

test-cpp: build-tests
	"$(WORK)/build/tests/cpp/kiln_tests" --gtest_brief=1

test-python: build
	@command -v chromium >/dev/null || test "$$(id -u)" != 0 || { apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } || echo "Without Chromium, the tests of the report's page are skipped."
	$(PYTEST) -m "not long" $(ARGS)

test-long: build
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || test "$$(id -u)" != 0 || { apt-get update -qq && apt-get install -qq --no-install-recommends g++-aarch64-linux-gnu qemu-user >/dev/null; } || echo "Without QEMU and a cross-compiler, the tests for Arm are skipped."
	$(PYTEST) -m long $(ARGS)

sanitize: $(VENV)/.ready
	cmake -S . -B "$(WORK)/sanitized" -G Ninja -DKILN_SANITIZE=ON -DKILN_TESTS=ON -DKILN_PYTHON=OFF >/dev/null
	cmake --build "$(WORK)/sanitized" --target kiln_tests
	"$(WORK)/sanitized/tests/cpp/kiln_tests" --gtest_brief=1

sanitize-gpu: build
	"$(VENV)/bin/python" tools/sanitize_gpu.py --jobs $(JOBS) $(ARGS)

lint: build-tests
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check --quiet
	ruff check --quiet
	mypy --cache-dir "$(WORK)/mypy" python
	$(MAKE) --no-print-directory --silent --keep-going --jobs $(JOBS) tidy

# Only for lint, since the objects must be current before make reads their times.
tidy: $(patsubst %,$(WORK)/tidied/%,$(shell git ls-files 'src/*.cpp' 'tests/cpp/*.cpp'))

# Ninja builds an object anew whenever its source, its headers or its flags change.
object_of = $(wildcard $(WORK)/build/CMakeFiles/*/$1.o $(WORK)/build/$(dir $1)CMakeFiles/*/$(notdir $1).o)

.SECONDEXPANSION:
$(WORK)/tidied/%: % $$(call object_of,$$*) .clang-tidy $(VENV)/bin/clang-tidy
	"$(VENV)/bin/clang-tidy" --quiet -p "$(WORK)/build" $<
	mkdir -p "$(@D)" && touch "$@"

format: $(VENV)/.ready
	clang-format -i $(CXX_FILES)
	ruff format --quiet
	ruff check --quiet --fix
