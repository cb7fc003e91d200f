PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
PACKAGES := protos core replay actors learner driver
PROTOS := $(wildcard protos/paceline_protos/v1/*.proto)
PEERS := $(patsubst %,.venv-%/.installed,sb3 sbx rllib sample-factory reverb cpprb)

unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest tools lint format protos docs install-check bench bench-gpu intensity learning long recovery chaos fuzz compiled

run: .venv/.installed  ## Train SAC on Pendulum
	$(BIN)/paceline train sac-pendulum

test: .venv/.installed  ## Everything that CI runs
	$(MAKE) --no-print-directory --jobs=2 lint pytest

pytest: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

tools: .tools/bin/docker-compose .tools/usr/bin/promtool  ## Prometheus and Compose, without which the tests of deploy/ are skipped

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/buf lint protos
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: .venv/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.installed  ## Write docs/settings.md again after a change to a setting
	$(BIN)/python docs/write_settings.py

install-check: .venv/.installed  ## Install a wheel and a git URL with all dependencies, and train
	INSTALL_FROM_SCRATCH=1 $(BIN)/pytest tests/test_install.py

# The last line proves that the stubs load on the oldest runtime that the package accepts.
protos: .venv-protos/.installed  ## Write the stubs again after a change to a .proto file
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=protos --grpc_python_out=protos \
		--mypy_out=quiet:protos --mypy_grpc_out=quiet:protos $(PROTOS)
	cd protos && ../.venv-protos/bin/python -c \
		"from paceline_protos.v1 import evaluator_pb2_grpc, learner_pb2_grpc, replay_pb2_grpc"

# A peer that cannot be installed stops nothing; the table says that it was not run.
bench: .venv/.installed  ## Speed beside the peers; takes CASES="sac replay", REPEATS=1, and ALONE=1 for no peers
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib $(PACKAGES)  # as pip does for the peers
	$(if $(ALONE),,-$(MAKE) --no-print-directory --silent --keep-going $(PEERS))
	$(BIN)/python benchmarks/speed.py $(CASES) $(if $(ALONE),--alone) $(if $(REPEATS),--repeats $(REPEATS))

bench-gpu: .venv/.installed  ## The tests that need a GPU, and speed on it. Starts no Ray
	$(BIN)/pytest -m cuda tests/learner tests/driver/test_checkpoints.py
	-$(MAKE) --no-print-directory --silent .venv-sb3/.installed
	$(BIN)/python benchmarks/speed.py gpu-sac gpu-pong

intensity: .venv/.installed  ## The worked example of docs/training-intensity.md, and its figures
	$(BIN)/paceline sweep sac-pendulum stop_return=-200 total_steps=100000 \
		evaluation_interval_steps=null min_time_s_per_iteration=0.5 \
		--grid training_intensity=4,16,64,256,1024 seed=0,1,2,3,4 --out runs/intensity
	$(BIN)/paceline plot runs/intensity --out docs/intensity-by-steps.svg
	$(BIN)/paceline plot runs/intensity --x wall_s --out docs/intensity-by-time.svg

learning: .venv/.installed  ## Train the short presets on three seeds, and write the results into docs/
	$(BIN)/python benchmarks/learning.py $(if $(FAMILY),--families $(FAMILY))

long: .venv/.installed  ## Train the Atari and MuJoCo presets; PRESETS and STEPS choose less
	$(BIN)/python benchmarks/long_presets.py $(if $(PRESETS),--presets $(PRESETS)) $(if $(STEPS),--steps $(STEPS))

recovery: .venv/.installed  ## The cost of a checkpoint, memory over time, and learning across a resume
	$(BIN)/python benchmarks/recovery.py

chaos: .venv/.installed  ## Kill and freeze roles and drivers, 102 times; SEED chooses which and when
	$(BIN)/python tests/support/chaos.py --seed $(or $(SEED),0)

compiled: .venv/.installed  ## Compile every algorithm's update, and compare it with the eager one
	$(BIN)/pytest --numprocesses 2 -m compiled

fuzz: .venv/.installed  ## Damaged fragments and checkpoints, 10,000 of each
	$(BIN)/pytest --numprocesses 2 --timeout 0 --hypothesis-profile fuzz tests/test_fuzz.py

.tools/bin/docker-compose:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge docker-compose

# Debian's, since conda-forge's has no promtool. It is only unpacked, so that no service starts.
.tools/usr/bin/promtool: | .tools/bin/docker-compose
	apt-get update -qq
	cd .tools && apt-get download -qq prometheus && dpkg --extract prometheus_*.deb . && rm *.deb

# Python compiles what it imports, which is far less than pip would. Some tests mount Ray read-only.
.venv/.installed: pyproject.toml constraints.txt
	@echo "Setting up .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -c constraints.txt --no-compile -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(rllib|serve|data|llm)/' .venv/lib/*/site-packages/ray
	$(BIN)/python -c "import torch._inductor.compile_fx, torch._inductor.codegen.cpp"  # or the first build would
	touch $@

.venv-protos/.installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/python $(PIP) -r $<
	touch $@

$(PEERS): .venv-%/.installed: benchmarks/requirements/%.txt benchmarks/requirements/constraints.txt
	@echo "Setting up .venv-$*."
	rm -f $@
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(PIP) -c benchmarks/requirements/constraints.txt -r $<
	touch $@
