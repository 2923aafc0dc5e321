PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
FORMATTED := $(NATIVE) $(wildcard tests/null_gpu/library/*)

.PHONY: install demo test test-sweep test-soak test-cluster test-gpu test-asan bench bench-gpu docs lint format

install: $(VENV)/.built

$(VENV)/.built: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/megatron demo

test: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-sweep: install
	$(BIN)/python -m tests.training.sweep
	$(BIN)/python -m tests.planner.sweep

test-soak: install
	$(BIN)/python -m tests.training.soak 100

test-cluster: install
	$(BIN)/pytest --quiet -m cluster

# The two GPU targets install nothing: they use $(PYTHON) and the CUDA build of torch that it has.
test-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest --quiet --numprocesses 4 -m gpu \
		tests/kernels tests/training/test_gpu.py tests/inference/test_gpu.py tests/posttrain/test_ppo.py

bench-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m benchmarks.training --gpu --rounds 5

# The peers have an environment of their own, since they hold some of our dependencies back.
bench:
	DS_BUILD_OPS=0 $(MAKE) install VENV=.venv-bench EXTRAS=bench,dev
	.venv-bench/bin/python -m benchmarks.training --chart build/performance.png

docs: install
	$(BIN)/python -m docs.make_flags > docs/flags.md
	for name in gpipe 1f1b interleaved zb-h1 zb-v; do \
		$(BIN)/megatron schedule --pipeline-schedule $$name --output docs/images/$$name.png; \
	done

# Works on a copy, so that the checkout keeps its fast build. Python is not built with the
# sanitizer, so its runtime is preloaded, with the C++ library whose exceptions it intercepts.
test-asan: install
	rm -rf build/asan && mkdir -p build/asan
	cp -R csrc megatron tests setup.py pyproject.toml README.md LICENSE build/asan
	cd build/asan && CPPFLAGS='-fsanitize=address -g1' \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/pytest --quiet --capture=sys -m 'not gpu' -k 'not triton' tests/kernels

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: install
	$(BIN)/ruff check --fix --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(FORMATTED)
