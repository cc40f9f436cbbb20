# Every target sets up what it needs. The virtual environment and the build stay outside the checkout.
PYTHON ?= python3
WORK ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kiln-dev/$(firstword $(shell echo "$(CURDIR)" | cksum))
VENV ?= $(WORK)/venv
JOBS ?= $(shell nproc)

export PATH := $(VENV)/bin:$(PATH)
# Without bytecode, each of the tests' processes would spend seconds importing PyTorch.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES = $(shell git ls-files '*.cpp' '*.cc' '*.h' '*.hpp' '*.c' '*.cu')

.PHONY: build demo test test-cpp test-python sanitize sanitize-gpu lint format benchmark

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

test-cpp: build
	@test -e /usr/include/gtest || test "$$(id -u)" != 0 || { apt-get update -qq && apt-get install -qq libgtest-dev; }
	cmake "$(WORK)/build" -DKILN_TESTS=ON >/dev/null
	cmake --build "$(WORK)/build" --target kiln_tests
	"$(WORK)/build/tests/cpp/kiln_tests" --gtest_brief=1

test-python: build
	@command -v chromium >/dev/null || test "$$(id -u)" != 0 || { apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } || echo "Without Chromium, the tests of the report's page are skipped."
	MALLOC_PERTURB_=129 OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive "$(VENV)/bin/pytest" --quiet --numprocesses $(JOBS) --dist worksteal $(ARGS)

sanitize: $(VENV)/.ready
	cmake -S . -B "$(WORK)/sanitized" -G Ninja -DKILN_SANITIZE=ON -DKILN_TESTS=ON -DKILN_PYTHON=OFF >/dev/null
	cmake --build "$(WORK)/sanitized" --target kiln_tests
	"$(WORK)/sanitized/tests/cpp/kiln_tests" --gtest_brief=1

GPU_KERNEL_TESTS = "$(VENV)/bin/pytest" --quiet -k cuda $(ARGS) \
  $(addprefix tests/python/test_,gpu_kernels.py fusion.py launch_shapes.py dtypes.py \
    dynamic_shapes.py random_programs.py)

# With backtraces on, a sanitizer changes which calls kiln.compile replays.
GPU_SANITIZER = compute-sanitizer --error-exitcode 1 --show-backtrace no

# Without PyTorch's caching allocator, each tensor has bounds of its own, and graph captures fail
# with API errors. racecheck faults in cuDNN and cuBLAS unless it checks their kernels too.
sanitize-gpu: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(GPU_SANITIZER) --tool memcheck \
	  --kernel-name kns=kiln_ --report-api-errors no $(GPU_KERNEL_TESTS)
	$(GPU_SANITIZER) --tool racecheck --kernel-name-exclude kns=2at6native $(GPU_KERNEL_TESTS)

lint: test-cpp
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check --quiet
	ruff check --quiet
	mypy --cache-dir "$(WORK)/mypy" python
	git ls-files 'src/*.cpp' 'tests/cpp/*.cpp' | xargs -P $(JOBS) -n 4 clang-tidy --quiet -p "$(WORK)/build"

format: $(VENV)/.ready
	clang-format -i $(CXX_FILES)
	ruff format --quiet
	ruff check --quiet --fix
