PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc kernels -type f)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python -m uota_fast.train

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc kernels tests -type f -regex '.*\.\(cpp\|h\|cu\|cuh\)' | xargs $(BIN)/clang-format --dry-run --Werror

.venv/installed .venv/installed-dev: pyproject.toml setup.py CMakeLists.txt $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.$(if $(findstring dev,$@),[dev])'
	touch .venv/installed $@
