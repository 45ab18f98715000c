PYTHON ?= python3
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: install install-dev install-trainers redis demo lint test test-system test-slow test-trainers test-vm
.PHONY: test-engine test-clusters

install: redis .venv/.project
install-dev: redis .venv/.dev
install-trainers: redis .venv-trainers/.dev

demo: install
	.venv/bin/supervisorctl demo

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# These mostly wait on other processes, so more workers than cores pay.
test: install-dev
	.venv/bin/pytest -q -n 4 --dist worksteal

# Needs the programs that scripts/install-test-tools.sh installs.
test-system: install-dev
	.venv/bin/pytest -q -n 3 --dist worksteal -m 'system and not slow'

# Needs GROMACS, which the same script installs.
test-trainers: install-trainers
	.venv-trainers/bin/pytest -q -n 3 --dist worksteal -m 'trainers and not slow'

# What CI has no time for. Needs all that those two need.
test-slow: install-trainers
	.venv-trainers/bin/pytest -q -n 3 --dist worksteal -m slow

# Needs micromamba, and downloads llama.cpp and a small model.
test-engine: install-trainers
	examples/language-model/install.sh .tools/engine
	.venv-trainers/bin/pytest -v -s -m engine tests/engine $(ARGS)

# Needs root on Debian, and micromamba. Both clusters and the daemons share this network namespace.
# `ARGS='-m clusters_ci'` runs one case on each.
test-clusters: install-dev .tools/.clusters
	unshare -n sh -c 'ip link set lo up && exec "$$@"' offline \
		.venv/bin/pytest -v --durations=0 -rsfE -m clusters tests/clusters $(ARGS)

.tools/.clusters: scripts/install-cluster-tools.sh
	scripts/install-cluster-tools.sh
	@touch $@

# Needs root on Debian. The guests see only the loopback of this network namespace.
test-vm: install-dev .vm/.built
	unshare -nm sh -c 'ip link set lo up && exec "$$@"' offline \
		.venv/bin/pytest -v --durations=0 -m vm tests/vm $(ARGS)

.vm/.built: scripts/build-vm-image.sh constraints.txt | .venv/bin/pip
	scripts/build-vm-image.sh .vm .venv/bin/python
	@touch $@

redis:
	@scripts/install-redis.sh

%/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $*

.PRECIOUS: %/bin/pip

.venv/.project: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -q -c constraints.txt -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -q -c constraints.txt -e '.[dev]'
	@touch $@ .venv/.project

.venv-trainers/.dev: pyproject.toml constraints.txt | .venv-trainers/bin/pip
	.venv-trainers/bin/pip install -q -c constraints.txt -e '.[dev,trainers]'
	.venv-trainers/bin/python scripts/download_test_model.py
	@touch $@
