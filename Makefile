PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
EXTENSION := megatron/_native$(shell $(PYTHON) -c 'import sysconfig as s; print(s.get_config_var("EXT_SUFFIX"))')
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
MEGATRON_CORE := megatron-core-0.16.1/.installed
# The last version whose checkpoints are `fully_sharded_model_space` by default.
OLDER_MEGATRON_CORE := megatron-core-0.13.1/.installed
FORMATTED := $(NATIVE) $(wildcard tests/null_gpu/library/*)

.PHONY: install demo test test-slow test-versions test-sweep test-soak test-cluster test-gpu
.PHONY: test-null-gpu test-plain-install test-asan bench bench-gpu bench-host docs lint format

install: $(VENV)/.extras

# The package alone, which is all that the demo needs.
$(VENV)/.built: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[pinned]'
	touch $@

# By its name pip finds the copy that is installed, and does not compile it again.
$(VENV)/.extras: $(VENV)/.built
	$(BIN)/pip install --quiet 'megatron3d[$(EXTRAS)]'
	touch $@

# Its package is named `megatron` too, so it gets a folder of its own. Without an `__init__.py` it
# would lose to ours, wherever it stood on the path.
define install-megatron-core
$(dir $(@D))bin/pip install --quiet --upgrade --no-deps --target $(@D) megatron-core==$*
touch $(@D)/megatron/__init__.py $@
endef

$(VENV)/megatron-core-%/.installed: | $(VENV)/.built
	$(install-megatron-core)

$(CUDA_VENV)/megatron-core-%/.installed: | $(CUDA_VENV)/.installed
	$(install-megatron-core)

demo: $(VENV)/.built
	$(BIN)/megatron demo

test: install $(VENV)/$(MEGATRON_CORE)
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-slow: install $(VENV)/$(MEGATRON_CORE) $(VENV)/$(OLDER_MEGATRON_CORE)
	$(BIN)/pytest --quiet --numprocesses 2 -m slow

# transformers holds `tokenizers` below 1.0, so that version gets a folder of its own.
$(VENV)/tokenizers-1/.installed: $(VENV)/.built
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) 'tokenizers>=1'
	touch $@

# These tests need no transformers, which refuses to load beside that version.
test-versions: install $(VENV)/tokenizers-1/.installed test-plain-install
	PYTHONPATH=$(abspath $(VENV))/tokenizers-1 $(BIN)/pytest --quiet \
		tests/data/test_tokenizer.py tests/data/test_long_texts.py \
		tests/cli/test_train_tokenizer.py tests/cli/test_preprocess.py

test-sweep: install
	$(BIN)/python -m tests.training.sweep
	$(BIN)/python -m tests.planner.sweep

test-soak: install
	$(BIN)/python -m tests.training.soak 100

test-cluster: install
	$(BIN)/pytest --quiet -m cluster

# The null GPU runs the checkout, so its environment gets only the requirements.
$(CUDA_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*p["dependencies"], *p["optional-dependencies"]["null-gpu"], sep="\n")' > $@.txt
	$(CUDA_VENV)/bin/pip install --quiet --requirement $@.txt
	mv $@.txt $@

# `make install` leaves this up to date too.
$(EXTENSION): setup.py $(NATIVE) | $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python setup.py --quiet build_ext --inplace
	touch $@

ifeq ($(shell uname -sm),Linux x86_64)
test-null-gpu: $(CUDA_VENV)/.installed $(EXTENSION)
	$(CUDA_VENV)/bin/python -m tests.null_gpu pytest --quiet --numprocesses 2 --dist worksteal \
		tests/null_gpu

# That environment is what a plain `pip install` gets: the newest torch, and none of our extras.
test-plain-install: $(CUDA_VENV)/.installed $(CUDA_VENV)/$(MEGATRON_CORE) $(EXTENSION)
	$(CUDA_VENV)/bin/python -m pytest --quiet --numprocesses 2 --dist worksteal \
		tests/data --ignore tests/data/test_text.py \
		tests/hf --ignore tests/hf/test_adapters.py --ignore tests/hf/test_family_tokenizers.py \
		tests/checkpoint/test_files.py tests/training/test_reports.py

bench-host: $(CUDA_VENV)/.installed $(CUDA_VENV)/$(MEGATRON_CORE) $(EXTENSION)
	$(CUDA_VENV)/bin/python -m benchmarks.host_time $(if $(BASELINE),--baseline $(BASELINE))
else
test-null-gpu test-plain-install bench-host:
	@echo "Skipping $@: it needs torch's CUDA build for x86-64 Linux."
endif

# The two targets for a real GPU install nothing: they use $(PYTHON) and its build of torch.
test-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest --quiet --numprocesses 4 -m gpu \
		tests/kernels tests/training/test_gpu.py tests/inference/test_gpu.py \
		tests/posttrain/test_ppo.py tests/posttrain/test_grpo.py

bench-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m benchmarks.training --gpu --rounds 5
	$(PYTHON) -m benchmarks.experts.layer
	$(PYTHON) -m benchmarks.generation --gpu

# The peers have an environment of their own, since they hold some of our dependencies back.
bench:
	DS_BUILD_OPS=0 $(MAKE) install .venv-bench/$(MEGATRON_CORE) VENV=.venv-bench EXTRAS=bench,dev
	.venv-bench/bin/python -m benchmarks.training --chart build/performance.png
	.venv-bench/bin/python -m benchmarks.experts
	.venv-bench/bin/python -m benchmarks.time_to_loss
	.venv-bench/bin/python -m benchmarks.grpo

docs: install
	$(BIN)/python -m docs.make_flags > docs/flags.md
	for name in gpipe 1f1b interleaved zb-h1 zb-v; do \
		$(BIN)/megatron schedule --pipeline-schedule $$name --output docs/images/$$name.png \
			--overwrite; \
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
