PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint reference bench bench-gpu bench-all

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# The peers require old or unbuildable packages, and work without them.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps 'torchattacks>=3.5.1' 'advertorch>=0.2.3' 'adv-lib>=0.2.8'
	touch $@

demo: .venv/installed
	$(BIN)/mlat demo demo/

# One thread per worker. tests/conftest.py orders the files, so that both workers end together.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict mlat commands
	$(BIN)/lint-imports --no-cache

reference: .venv/installed
	$(BIN)/python docs/generate_reference.py > docs/reference.md

bench: .venv/installed-dev
	$(BIN)/python benchmarks/attacks.py
	$(BIN)/python benchmarks/gradients.py
	$(BIN)/python benchmarks/stages.py

bench-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py

bench-all: bench
	for name in startup prepared_attack jacobians training consistency data report kills preprocessing; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

include benchmarks/papers/common.mk benchmarks/papers/paper1.mk benchmarks/papers/paper2.mk
