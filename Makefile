# PYTHON=python3.12 chooses the interpreter, and TORCH_INDEX=URL where torch comes from.
MAKE_VENV := PYTHON=$(PYTHON) sh scripts/make_venv.sh
BIN := .venv/bin
# Whole runs spend time waiting, so a third process keeps two cores busy.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
ACTIONLINT = $(or $(wildcard .tools/bin/actionlint),$(shell command -v actionlint || true))
PACKAGES := protos core replay actors learner driver
PROTOS := $(wildcard protos/paceline_protos/v1/*.proto)
PEERS := $(patsubst %,.venv-%/.installed,sb3 sbx rllib sample-factory reverb cpprb)

unexport PYTHONDONTWRITEBYTECODE

.PHONY: run help test test-all test-containers pytest pytest-all tools lint format protos docs
.PHONY: install-check bench bench-gpu intensity learning hindsight offline long loading recovery chaos fuzz compiled
.PHONY: simulators

run: .venv/.installed  ## Train SAC on Pendulum
	$(BIN)/paceline train sac-pendulum

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-16s %s\n", $$1, $$2}' Makefile

test: .venv/.installed  ## Lint, and run the tests that every change needs. CI runs this
	$(MAKE) --no-print-directory --jobs=2 lint pytest

test-all: .venv/.installed  ## The same, with the tests marked slow or compiled
	$(MAKE) --no-print-directory --jobs=2 lint pytest-all

test-containers: .venv/.installed  ## Build the image and train under Compose. Needs a container engine
	$(BIN)/pytest -m containers tests/deploy

pytest: .venv/.installed
	$(PYTEST)

pytest-all: .venv/.installed
	$(PYTEST) -m 'not containers'

tools: .tools/bin/docker-compose .tools/bin/actionlint .tools/usr/bin/promtool  ## Fetch Compose, actionlint and Prometheus, which some checks need

lint: .venv/.installed  ## Check style, the protocol, imports, types, the manual and the workflow
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/buf lint protos
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	$(if $(ACTIONLINT),$(ACTIONLINT) .github/workflows/*.yml,@echo 'Left out actionlint; `make tools` fetches it.')

format: .venv/.installed  ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.installed  ## Write docs/settings.md again after a change to a setting
	$(BIN)/python docs/write_settings.py

install-check: .venv/.installed  ## Install a wheel and a git URL with all dependencies, and train
	INSTALL_FROM_SCRATCH=1 $(BIN)/pytest -m '' -k test_install.py

# The last line proves that the stubs load on the oldest runtime that the package accepts.
protos: .venv-protos/.installed  ## Write the stubs again after a change to a .proto file
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=protos --grpc_python_out=protos \
		--mypy_out=quiet:protos --mypy_grpc_out=quiet:protos $(PROTOS)
	cd protos && ../.venv-protos/bin/python -c \
		"from paceline_protos.v1 import evaluator_pb2_grpc, learner_pb2_grpc, replay_pb2_grpc, simulator_pb2_grpc"

# A peer that cannot be installed stops nothing; the table says that it was not run.
bench: .venv/.installed  ## Speed beside the peers; takes CASES="sac replay", REPEATS=1, and ALONE=1 for no peers
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib $(PACKAGES)  # as pip does for the peers
	$(if $(ALONE),,-$(MAKE) --no-print-directory --silent --keep-going $(PEERS))
	$(BIN)/python benchmarks/speed.py $(CASES) $(if $(ALONE),--alone) $(if $(REPEATS),--repeats $(REPEATS))

bench-gpu: .venv/.installed  ## The tests that need a GPU, and speed on it. Starts no Ray
	$(BIN)/pytest -m cuda
	-$(MAKE) --no-print-directory --silent .venv-sb3/.installed
	$(BIN)/python benchmarks/speed.py gpu-sac gpu-pong

intensity: .venv/.installed  ## The worked example of docs/training-intensity.md, and its figures
	$(BIN)/paceline sweep sac-pendulum stop_return=-200 total_steps=100000 \
		evaluation_interval_steps=null min_time_s_per_iteration=0.5 \
		--grid training_intensity=4,16,64,256,1024 seed=0,1,2,3,4 --out runs/intensity
	$(BIN)/paceline plot runs/intensity --out docs/images/intensity-by-steps.svg
	$(BIN)/paceline plot runs/intensity --x wall_s --out docs/images/intensity-by-time.svg

learning: .venv/.installed  ## Train the short presets on three seeds, and write the results into docs/
	$(BIN)/python benchmarks/learning.py $(if $(FAMILY),--families $(FAMILY))

hindsight: .venv/.installed .venv-robotics/.installed  ## The same for the presets with goals
	PYTHONPATH="$(CURDIR)/.venv-robotics" $(BIN)/python benchmarks/hindsight.py

offline: .venv/.installed  ## The same for the examples that train from a recording
	$(BIN)/python benchmarks/offline.py

long: .venv/.installed  ## Train the Atari and MuJoCo presets; PRESETS and STEPS choose less, and all take days
	$(BIN)/python benchmarks/long_presets.py $(if $(PRESETS),--presets $(PRESETS)) $(if $(STEPS),--steps $(STEPS))

loading: .venv/.installed  ## The memory and CPU time of loading datasets of 1 and 10 million steps
	$(BIN)/python benchmarks/loading.py

recovery: .venv/.installed  ## The cost of a checkpoint, memory over time, and learning across a resume
	$(BIN)/python benchmarks/recovery.py

simulators: .venv/.installed examples/simulator/node_modules  ## Train the JavaScript cart-pole while simulators are killed, and time a step. Needs node
	$(BIN)/python benchmarks/simulators.py $(if $(SEEDS),--seeds $(SEEDS))

chaos: .venv/.installed  ## Kill and freeze roles, simulators and drivers, 1,020 times; SEEDS chooses which and when
	$(BIN)/python tests/support/chaos.py $(if $(SEEDS),--seeds $(SEEDS))

compiled: .venv/.installed  ## Compile every algorithm's update, and compare it with the eager one
	$(PYTEST) -m 'compiled and not containers'

fuzz: .venv/.installed  ## Damaged fragments and checkpoints, 10,000 of each
	$(PYTEST) --timeout 0 --hypothesis-profile fuzz -m '' -k test_fuzz.py

examples/simulator/node_modules: examples/simulator/package.json
	cd examples/simulator && npm install --no-audit --no-fund
	touch $@

.tools/bin/docker-compose:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge docker-compose

.tools/bin/actionlint: | .tools/bin/docker-compose
	micromamba install --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge actionlint

# Debian's, since conda-forge's has no promtool. It is only unpacked, so that no service starts.
.tools/usr/bin/promtool: | .tools/bin/actionlint
	apt-get update -qq
	cd .tools && apt-get download -qq prometheus && dpkg --extract prometheus_*.deb . && rm *.deb

# Python compiles what it imports, which is far less than pip would. Some tests mount Ray read-only.
.venv/.installed: pyproject.toml constraints.txt
	PIP_COMPILE=false $(MAKE_VENV) .venv -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(rllib|serve|data|llm)/' .venv/lib/*/site-packages/ray
	$(BIN)/python -c "import torch._inductor.compile_fx, torch._inductor.codegen.cpp"  # or the first build would
	touch $@

# TORCH_INDEX= keeps torch out of the environments that do not ask for it.
.venv-protos/.installed: protos/requirements.txt
	VERSIONS="3.11 3.12" TORCH_INDEX= $(MAKE_VENV) .venv-protos -r $<
	touch $@

# FetchReach needs an older MuJoCo than the other presets were measured on.
.venv-robotics/.installed: | .venv/.installed
	$(BIN)/pip install --no-deps --target .venv-robotics mujoco==3.11.0
	touch $@

$(PEERS): .venv-%/.installed: benchmarks/requirements/%.txt benchmarks/requirements/constraints.txt
	rm -f $@
	$(if $(shell grep ^torch $<),,TORCH_INDEX=) $(MAKE_VENV) .venv-$* -c benchmarks/requirements/constraints.txt -r $<
	touch $@
