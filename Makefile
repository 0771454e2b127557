PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint package kernels drivers dma-buf levels arm

# Installs an extra into the virtual environment, again whenever the dependencies change.
.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

run: .venv/.has-examples
	$(BIN)/python examples/photos.py $(PHOTOS)

test: .venv/.has-test
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.has-lint .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

# Installs the last commit outside the checkout, and runs the main job there. It needs git.
package: .venv/.has-lint
	.ci/package

# Looks for races and overruns in generated kernels. It needs Oclgrind, or apt and root to get it.
kernels: .venv/.has-test
	tests/oclgrind/run.sh

# Runs the value tests and `treadle stress` on Intel's CPU runtime and on Mesa's Rusticl. It needs
# Debian on x86-64, micromamba, and root to install the libraries that Rusticl uses.
drivers: .venv/.has-test
	tests/drivers/run.sh

# Tests real dma-bufs in a virtual machine. It needs Debian on x86-64, and root to install QEMU.
dma-buf: .venv/.has-test
	tests/dma_buf/boot.sh

# The pool's results in code for other processors. Tests of other targets' schedules are left out.
POOL_TESTS := tests/codegen/test_cpu_*.py tests/workloads/test_values.py
OWN_TARGET := not (avx2 or neon or opencl or builds)

# AVX2, and x86-64 without it. It needs a processor that has AVX2.
levels: .venv/.has-test
	for level in x86-64-v3 x86-64; do \
		TREADLE_CPU=$$level TREADLE_TEST_POOL_ONLY=1 \
			$(BIN)/pytest -q $(POOL_TESTS) -k '$(OWN_TARGET)' || exit; \
	done

# aarch64, under QEMU, where building is slow. It needs Debian, and root to install QEMU.
MANY_BUILDS := random or any_shape or promotion or sums_widen or test_layouts or test_casts
arm: .venv/.has-test
	tests/arm/run.sh $(POOL_TESTS) tests/devices/test_maths.py::test_every_cast \
		tests/devices/test_maths.py::test_every_row_of_the_table \
		-k '$(OWN_TARGET) and not ($(MANY_BUILDS) or x86-64 or float16 and table)'
