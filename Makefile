# Every target does its own set-up, in .venv. The GPU code is built if nvcc is found.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, so the first import must be able to keep it.
unexport PYTHONDONTWRITEBYTECODE
# Ninja would try to share the jobs of `make --jobs`, and fail.
unexport MAKEFLAGS

SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include python src tests/cpp -type f -not -name '*.pyc')
NATIVE := $(filter %.h %.cpp %.cuh %.cu,$(SOURCES) $(wildcard examples/cpp/*))
# Arguments for pytest. Under qemu the whole suite would take hours.
AARCH64_TESTS ?= $(patsubst %,tests/test_%.py,resampling step filter opm opm_gradients) -k 'by_hand \
	or matches_float64 or published or bits_d or uneven or gradcheck or (any_size and not gradients) \
	or float16_n or exactly or schemes'

SANITIZED_TESTS ?= -n auto $(wildcard $(patsubst %,tests/test_%*.py,resampling step filter opm process))

.PHONY: demo test test-installed test-packages test-aarch64 test-sanitizers speed-cpp lint format
demo: .venv/scifuse .venv/group-demo
	mkdir -p out
	$(BIN)/python -m scifuse
	$(BIN)/python examples/nile.py --plot out/nile.png
	$(BIN)/python examples/alignment.py --plot out/alignment.png
	$(BIN)/python examples/robot.py --plot out/robot.png

# The workers share the cores, so the idle threads of torch and NumPy must not spin.
test: .venv/scifuse .venv/models
	build/cmake/tests/cpp/scifuse_tests --gtest_brief=1
	SCIFUSE_REQUIRE_MODELS=1 OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-installed: .venv/scifuse
	.ci/examples build/cmake

# These four are too slow for .ci/run.
test-sanitizers: .venv/group-build .venv/group-test
	.ci/sanitize address,undefined $(SANITIZED_TESTS)
	.ci/sanitize thread $(SANITIZED_TESTS) -k 'threads or bits or many or share'

test-packages: .venv/group-package
	.ci/packages

test-aarch64: .venv/group-build
	.ci/aarch64 $(AARCH64_TESTS)

speed-cpp: .venv/scifuse .venv/group-test
	$(BIN)/cmake --build build/cmake --target scifuse_speed
	$(BIN)/python tests/cpp/speed.py build/cmake/tests/cpp/libscifuse_speed.so

lint: .venv/scifuse .venv/group-test .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python .ci/tidy.py build/cmake

format: .venv/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.PRECIOUS: .venv/group-%
.venv/group-%: pyproject.toml .venv/pip
	$(BIN)/python -m pip install --quiet --no-compile --group $*
	touch $@

# Some ask for another Python, but the parts that the tests import run on ours.
.venv/models: .venv/group-test .venv/group-model-imports
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --ignore-requires-python --group models
	touch $@

# With the build's own tools in .venv, a change recompiles only what it touches.
.venv/scifuse: $(SOURCES) .venv/group-build
	$(BIN)/python -m pip install --no-build-isolation -Cbuild-dir=build/cmake -Ccmake.define.SCIFUSE_TESTS=ON .
	touch $@
