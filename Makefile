PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test setup clean

run: setup  ## Stream an answer, then print a short benchmark.
	$(BIN)/lamina chat $(MODEL) --prompt "Why is the sky blue? Answer briefly." --max-new-tokens 96
	$(BIN)/lamina bench $(MODEL)

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

setup: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The install is editable: only a change to the kernels or the dependencies needs it again.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[test]"
	touch $@

clean:
	rm -rf $(VENV) build dist
