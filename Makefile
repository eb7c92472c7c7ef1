# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
# PyPI's torch is the CUDA build, which works too but is 3 GB, so PyTorch's CPU index comes first.
CPU_INDEX ?= https://download.pytorch.org/whl/cpu
RECORDING ?= gpu-check.json
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile

ALLOCATOR := $(wildcard src/gputwin/_runtime/allocator/*.py src/gputwin/_checks/*.py)
.PHONY: demo test test-cuda-wheel lint build opinfo bench published gpu-check gpu-compare clean

demo: .venv/built
	.venv/bin/gputwin run examples/train_transformer.py

test: .venv/built
	.venv/bin/gputwin doctor
	.venv/bin/pytest $(PYTEST_ARGS)

test-cuda-wheel: .venv-cuda/built
	.venv-cuda/bin/gputwin doctor
	.venv-cuda/bin/pytest $(PYTEST_ARGS)

lint: .venv/built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror src/gputwin/_pytorch/native/*
	.venv/bin/mypy
	.venv/bin/lint-imports

build: .venv/built

opinfo: .venv/built .venv-cuda/built
	.venv/bin/python tests/opinfo.py
	.venv-cuda/bin/python tests/opinfo.py

bench: .venv/built
	.venv/bin/python benchmarks/ratios.py
	.venv/bin/gputwin run benchmarks/scaling.py
	.venv/bin/python benchmarks/replay.py

published: .venv/built
	.venv/bin/python tools/published_figures.py

# This installs nothing: it uses the Python on PATH, with its torch, CuPy and pytest.
gpu-check:
	$(PYTHON) tools/gpu_check record $(RECORDING)

gpu-compare: .venv/built
	.venv/bin/python tools/gpu_check compare $(RECORDING)

clean:
	rm -rf .venv .venv-cuda build dist src/*.egg-info
	find src -name '*.so' -delete

.venv/torch:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-deps --retries 0 --timeout 10 --index-url $(CPU_INDEX) '$(TORCH)' \
		2>/dev/null || echo "The CPU index is out of reach, so pip's own will be used."
	.venv/bin/pip install -q '$(TORCH)'
	touch $@

.venv-cuda/torch:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -q '$(CUDA_TORCH)'
	touch $@

# Installing compiles the allocator, so it is repeated when that changes.
%/built: %/torch pyproject.toml setup.py $(ALLOCATOR)
	$*/bin/pip install -q -e '.[dev]'
	touch $@
