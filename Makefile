VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
# The torch release that the project is tested on. Any from 2.11 on works: make demo TORCH=torch
TORCH ?= torch==2.13.0
# The Triton that its CUDA build requires. Beside a CPU build, pip would take the newest.
TRITON ?= $(if $(filter torch==2.13.0,$(TORCH)),triton==3.7.1,triton)

.PHONY: demo serve test test-quick test-gpu bench-gpu lint install

demo: install
	$(BIN)/fastvideo generate --config demo --sp-size 2 --device cpu --output-path outputs/demo.mp4 --overwrite

serve: install
	$(BIN)/fastvideo serve --config demo --device cpu --output-path outputs/server/

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-quick: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not gpu and not slow'

test-gpu: install
	$(BIN)/pytest -m gpu

bench-gpu: install
	PATH="$(abspath $(BIN)):$$PATH" scripts/bench_gpu.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' '$(TRITON)' --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps diffsynth==1.1.9 # the tests' oracle for Step-Video
	touch $@
