# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# PyPI's torch is the CUDA build, which works too but is 3 GB, so PyTorch's CPU index comes first.
CPU_INDEX ?= https://download.pytorch.org/whl/cpu
# Each release of torch with the Python that it is tested on. The recordings of the others are
# relative to those of the first.
RELEASES ?= 2.14:3.11 2.10:3.12 2.11:3.13 2.12:3.11 2.13:3.12 2.15:3.12 2.16:3.13
# The release whose CUDA wheel a single run uses.
RELEASE ?= 2.16
RELEASE_PYTHON ?= $(PYTHON)
RECORDING ?= gpu-check
# Folders or files for `test-cuda-wheel`, where not all tests are wanted.
TESTS ?=
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile

MYPYC := $(wildcard src/gputwin/_runtime/allocator/*.py src/gputwin/_runtime/allocator/*.c \
	src/gputwin/_checks/*.py src/*/_timing/clock.py src/*/_timing/entries.py)
NATIVE := $(shell find src/gputwin tools -name '*.[ch]' -o -name '*.cpp')
CUDA_VENV := .venv-$(RELEASE)
UV := .venv-uv/bin/uv

.PHONY: demo test test-cuda-wheel test-libraries test-releases lint build opinfo bench published clean
.PHONY: cuda-wheel test-install published-fine-tunes time-model recordings recordings-of-release gpu-check gpu-compare

# Makes a target for each release. An environment takes 7 GB, so each goes before the next comes.
define for_each_release
failed=; for pair in $(RELEASES); do \
	$(MAKE) $(1) RELEASE=$${pair%:*} RELEASE_PYTHON=$${pair#*:} || failed="$$failed $$pair"; \
	rm -rf .venv-$${pair%:*}; \
done; [ -z "$$failed" ] || { echo "$(1) failed with torch:Python$$failed"; exit 1; }
endef

demo: .venv/built
	.venv/bin/gputwin run examples/train_transformer.py

test: .venv/built
	.venv/bin/gputwin doctor
	.venv/bin/pytest $(PYTEST_ARGS)

test-cuda-wheel: $(CUDA_VENV)/built
	$(CUDA_VENV)/bin/gputwin doctor
	$(CUDA_VENV)/bin/pytest $(PYTEST_ARGS) $(TESTS)

# The tests of third-party libraries, which the other targets skip where those are not installed.
test-libraries: $(CUDA_VENV)/libraries
	$(CUDA_VENV)/bin/pytest $(PYTEST_ARGS) tests/libraries

# Builds a wheel from the last commit by its git URL, and tries it outside the checkout.
test-install:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; cd "$$folder"; \
	$(PYTHON) -m venv venv; \
	venv/bin/pip wheel -q --no-deps 'git+file://$(CURDIR)'; \
	venv/bin/pip install -q gputwin-*.whl '$(TORCH)'; \
	cp '$(CURDIR)'/examples/*_transformer.py .; \
	GPUTWIN_CACHE_DIR=cache venv/bin/gputwin run --html run.html train_transformer.py; \
	GPUTWIN_CACHE_DIR=cache GPUTWIN_FILE_GUARD=preload venv/bin/gputwin fit large_transformer.py

test-releases:
	@$(call for_each_release,test-cuda-wheel)

lint: .venv/built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	.venv/bin/mypy
	.venv/bin/lint-imports
	@# ruff does not see into the programs that tests keep in strings.
	! grep -rnE --include='*.py' '(from|import) tools\b|["/]tools/' tests

build: .venv/built

cuda-wheel: $(CUDA_VENV)/torch

opinfo: .venv/built $(CUDA_VENV)/built
	.venv/bin/python tests/opinfo.py
	$(CUDA_VENV)/bin/python tests/opinfo.py

bench: $(CUDA_VENV)/libraries
	$(CUDA_VENV)/bin/python benchmarks/ratios.py
	$(CUDA_VENV)/bin/gputwin run --dry --gpu h200 benchmarks/llama.py 8b
	$(CUDA_VENV)/bin/gputwin run --world-size 64 --gpu h100 benchmarks/llama.py 70b
	$(CUDA_VENV)/bin/gputwin run benchmarks/scaling.py
	$(CUDA_VENV)/bin/python benchmarks/replay.py

published: .venv/built
	.venv/bin/python tools/published_figures.py

published-fine-tunes: $(CUDA_VENV)/libraries
	$(CUDA_VENV)/bin/python tools/published_fine_tunes.py

# Fits the time model to the public measurements in the folder MEASUREMENTS, and prints its errors.
time-model: $(CUDA_VENV)/libraries
	$(UV) pip install -q --python $(CUDA_VENV) timm
	$(CUDA_VENV)/bin/python -m tools.timing $(MEASUREMENTS) $(TIME_MODEL_ARGS)

# With RECORDER_ARGS=--check, this writes nothing, and fails if a recording comes out differently.
recordings:
	@$(call for_each_release,recordings-of-release)

recordings-of-release: $(CUDA_VENV)/torch
	$(CUDA_VENV)/bin/python -m tools.recorder data $(RECORDER_ARGS)

# This installs nothing: it uses the Python on PATH, with its torch and CuPy, and with the packages
# of tools/recorder/gpu/requirements.txt.
gpu-check:
	$(PYTHON) -m tools.recorder gpu $(RECORDING) $(RECORDER_ARGS)

gpu-compare: .venv/built
	.venv/bin/python -m tools.recorder compare $(RECORDING) $(RECORDER_ARGS)

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info
	find src -name '*.so' -delete

.venv/torch:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-deps --retries 0 --timeout 10 --index-url $(CPU_INDEX) '$(TORCH)' \
		2>/dev/null || echo "The CPU index is out of reach, so pip's own will be used."
	.venv/bin/pip install -q '$(TORCH)'
	touch $@

# uv also finds or fetches the other versions of Python.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

$(CUDA_VENV)/torch: | $(UV)
	$(UV) venv -q --clear --python $(RELEASE_PYTHON) $(CUDA_VENV)
	$(UV) pip install -q --no-cache --compile-bytecode --python $(CUDA_VENV) \
		'torch==$(RELEASE).*' expecttest numpy
	touch $@

# Installing runs mypyc, so it is repeated when its sources change.
.venv/built: .venv/torch pyproject.toml setup.py $(MYPYC)
	.venv/bin/pip install -q -e '.[dev]'
	.venv/bin/python -m compileall -q src
	touch $@

$(CUDA_VENV)/built: $(CUDA_VENV)/torch pyproject.toml setup.py $(MYPYC)
	$(UV) pip install -q --no-cache --compile-bytecode --python $(CUDA_VENV) -e '.[dev]'
	$(CUDA_VENV)/bin/python -m compileall -q src
	touch $@

$(CUDA_VENV)/libraries: $(CUDA_VENV)/built
	$(UV) pip install -q --no-cache --compile-bytecode --python $(CUDA_VENV) \
		-r pyproject.toml --extra libraries
	touch $@
