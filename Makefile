PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint package kernels drivers dma-buf

# Installs an extra into the virtual environment, again whenever the dependencies change.
.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

run: .venv/.has-examples
	$(BIN)/python examples/photos.py $(PHOTOS)

test: .venv/.has-test
	$(BIN)/pytest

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
