# Each target sets up what it needs in .venv (or .venv-bench), and rebuilds when the C++ changes.
PYTHON ?= python3
SEED ?= 0
NATIVE := $(wildcard rbserver/table/native/*/*)
# Many tests wait on other processes, so it takes three workers to keep two cores busy.
PYTEST := -m pytest -n 3 --dist worksteal
UV := .venv/bin/uv pip install --quiet
TOOLS := filelock hypothesis nanobind pytest pytest-timeout pytest-xdist scipy
LOWEST := $(addprefix --extra ,torch tensordict ray sb3 gymnasium datasets)
NEEDS_NEWER := not (torchrl or README or arrow or parquet or e8m0 or float4 or pythons_casts or test_ale)
# The longer checkpoint runs pass there too, and are left out to save time.
OLD_TORCHRL := $(wildcard tests/integrations/test_torchrl*) -k "not (both_ways and 122)"
# With only loopback, since Ray asks cloud metadata addresses even when its statistics are off.
ALONE := unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh
ALL_CPP := $(NATIVE) tests/variant/steps.h $(wildcard benchmarks/*.cpp)

.PHONY: demo test test-slow test-newest test-torchrl test-lowest test-all test-wheels wheels docs lint format chaos bench gpu clean
.SECONDARY:

demo: .venv/.has-demo .venv/.built
	.venv/bin/python examples/demo.py --seed $(SEED) $(ARGS)

test: .venv/.has-test .venv/.built
	.venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-all: test test-slow test-newest test-torchrl

test-slow: .venv/.has-test .venv/.built
	.venv/bin/python $(PYTEST) -m slow $(ARGS)

# Nothing here is pinned, so a new release that breaks us shows as a failure.
test-newest: .venv/.has-test | .venv-newest/pyvenv.cfg
	$(UV) --python .venv-newest --upgrade --editable . -r pyproject.toml --all-extras $(TOOLS)
	.venv-newest/bin/python $(PYTEST) -m compiles $(ARGS)

# The older releases of TorchRL, each laid over the tests' own environment.
test-torchrl: $(addprefix test-torchrl-,0.8 0.11)

test-torchrl-%: build/torchrl-%/.installed .venv/.built
	PYTHONPATH=$(CURDIR)/build/torchrl-$* .venv/bin/python $(PYTEST) $(OLD_TORCHRL) $(ARGS)

build/torchrl-%/.installed: requirements/torchrl-%.txt .venv/.has-test
	rm -rf $(@D) && $(UV) --python .venv --no-deps --target $(@D) -r $<
	@touch $@

# Each requirement at its lower bound. TorchRL and compiling need a newer torch.
test-lowest: .venv/.has-test | .venv-lowest/pyvenv.cfg
	$(UV) --python .venv-lowest --resolution lowest-direct -r pyproject.toml $(LOWEST)
	$(UV) --python .venv-lowest --editable . $(TOOLS)
	.venv-lowest/bin/python $(PYTEST) -m "not slow and not compiles" --ignore-glob "*torchrl*" \
		--ignore-glob "*test_compile*" -k "$(NEEDS_NEWER)" $(ARGS)

# These need micromamba, and the second qemu-user. ARGS picks some: "aarch64", "3.12", "x86_64-3.14".
wheels: .venv/.has-release
	.venv/bin/python release/build.py $(ARGS)

test-wheels: .venv/.has-release
	.venv/bin/python release/check.py $(ARGS)

docs: .venv/.has-docs
	mkdir -p build/pages && ln -sfnr README.md CHANGELOG.md CONTRIBUTING.md docs build/pages
	PATH="$(CURDIR)/.venv/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build
	@echo "Open build/site/index.html"

chaos: .venv/.built
	cd tests && ../.venv/bin/python -m chaos.rig ring --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig frames --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig heap --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig heap-flow --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig tasks --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig best --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig reservoir --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig flow --seed $(SEED) $(ARGS)
	cd tests && ../.venv/bin/python -m chaos.rig operator --seed $(SEED) --faults 50 $(ARGS)

lint: .venv/.has-test .venv/.built
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror $(ALL_CPP)

format: .venv/.has-test
	.venv/bin/ruff check --fix-only --quiet .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(ALL_CPP)

bench: .venv-bench/.has-bench .venv-bench/.built .venv-reverb/.has-reverb
	.venv-bench/bin/python benchmarks/run.py $(ARGS)
	.venv-bench/bin/python benchmarks/laps.py
	.venv-bench/bin/python benchmarks/compiled.py
	.venv-bench/bin/python benchmarks/adapter.py
	.venv-bench/bin/python benchmarks/cliffs.py
	.venv-bench/bin/python benchmarks/crowding.py
	mkdir -p build && $(CXX) -O3 benchmarks/read_floor.cpp -o build/read_floor && build/read_floor
	.venv-bench/bin/python benchmarks/scaling.py
	.venv-bench/bin/python benchmarks/server.py
	.venv-bench/bin/python benchmarks/snapshots.py
	.venv-bench/bin/python benchmarks/network.py .venv-reverb/bin/python
	.venv-bench/bin/python benchmarks/fan_out.py
	$(ALONE) .venv-bench/bin/python benchmarks/shards.py
	.venv-bench/bin/python benchmarks/counters.py
	.venv-bench/bin/python benchmarks/feeding.py
	.venv-bench/bin/python benchmarks/resident.py
	.venv-bench/bin/python benchmarks/fields.py
	.venv-bench/bin/python benchmarks/disk.py
	$(CXX) -O2 -shared -fPIC benchmarks/codec_floor.cpp -o build/codec_floor.so
	.venv-bench/bin/python benchmarks/heap.py build/codec_floor.so
	$(ALONE) .venv-bench/bin/python benchmarks/tasks.py
	.venv-bench/bin/python benchmarks/pong.py
	$(ALONE) .venv-bench/bin/python benchmarks/training.py --reverb .venv-reverb/bin/python

# Every CUDA test and benchmark. It needs the CUDA build of torch that the benchmarks have.
gpu: .venv-bench/.has-bench .venv-bench/.built
	.venv-bench/bin/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'make gpu needs a CUDA device.')"
	.venv-bench/bin/python -m pip install --quiet $(TOOLS)
	.venv-bench/bin/python -m pytest tests/handle tests/resident tests/rows tests/samplers -k "cuda or gpu" $(ARGS)
	.venv-bench/bin/python benchmarks/feeding.py
	.venv-bench/bin/python benchmarks/resident.py cuda
	.venv-bench/bin/python examples/fast_td3.py

clean:
	rm -rf .venv .venv-* build dist

%/pyvenv.cfg:
	$(PYTHON) -m venv $*

.venv/.has-%: requirements/%.txt requirements/demo.txt | .venv/pyvenv.cfg
	@echo "Installing $<; torch makes the first time slow."
	.venv/bin/python -m pip install --quiet -r $<
	@touch $@

.venv-bench/.has-bench: requirements/bench.txt | .venv-bench/pyvenv.cfg
	.venv-bench/bin/python -m pip install --quiet -r $<
	@touch $@

.venv-reverb/.has-reverb: requirements/reverb.txt | .venv-reverb/pyvenv.cfg
	.venv-reverb/bin/python -m pip install --quiet -r $<
	@touch $@

%/.built: pyproject.toml CMakeLists.txt $(NATIVE) | %/pyvenv.cfg
	@echo "Compiling the kernels, which takes a minute or two."
	$*/bin/python -m pip install --quiet --editable .
	@touch $@
