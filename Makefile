# Every target builds .venv first if it must. Pass settings and options in ARGS, as in
#   make grid GRID=small ARGS="train.lr=5e-5 --dry-run"

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
GRID ?= paper
SWEEP ?= reptile
# Where there is SLURM, work goes through slurm/site.yaml. `CLUSTER=` keeps it on this machine.
CLUSTER ?= $(if $(shell command -v sbatch),site)

metalearn := $(VENV)/bin/python launch.py
cluster := $(if $(CLUSTER),--cluster "$(CLUSTER)")
install := $(VENV)/bin/pip install --quiet

.PHONY: help install demo data grid status logs cancel report debug sweep sync doctor bench gpu-check results tuner test lint docs

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "%-10s %s\n", $$1, $$2}'

install: $(VENV)/installed  ## Build the environment

demo: install  ## A small grid on a synthetic sample, in a few minutes
	$(metalearn) grid demo $(ARGS)
	$(metalearn) report demo $(ARGS)

data: install  ## Download and tokenise what GRID needs
	$(metalearn) data fetch "$(GRID)" $(cluster) $(ARGS)

grid: install  ## Submit what is missing of GRID
	$(metalearn) grid "$(GRID)" $(cluster) $(ARGS)

status logs cancel report sync: install
	@$(metalearn) $@ "$(GRID)" $(cluster) $(ARGS)
status:  ## Show GRID's results, and what is running or failed
logs:  ## Print the log of a failed or running stage
cancel:  ## Stop GRID's jobs
report:  ## Write GRID's report
sync:  ## Send offline runs to W&B

debug: GRID = demo
debug: install  ## Run one cell of GRID (by default the demo) in the foreground
	$(metalearn) debug "$(GRID)" $(ARGS)

sweep: install  ## Create the W&B sweep SWEEP and start agents
	$(metalearn) sweep "$(SWEEP)" $(cluster) $(ARGS)

doctor: install  ## Check the install and devices, and try GRID's layouts on the cluster
	$(metalearn) doctor "$(GRID)" $(cluster) $(ARGS)

bench: $(VENV)/installed-dev  ## Time each workload beside stock transformers
	$(VENV)/bin/python -m benchmarks.compare $(ARGS)

gpu-check: $(VENV)/installed-dev  ## Check and time everything on a GPU, offline, in under 9 minutes
	$(VENV)/bin/python -m tests.gpu_check $(ARGS)

results: OUT = runs
results: install  ## Run GRID on this machine, and copy its tables and scores to results/
	$(metalearn) grid "$(GRID)" out="$(OUT)" $(ARGS)
	$(metalearn) report "$(OUT)/grids/$(GRID)" --rows 0
	$(VENV)/bin/python results/keep.py "$(OUT)/grids/$(GRID)"

tuner: OUT = runs
tuner: install  ## Meta-learn the ridge head's tuner again, and put it in the package
	$(metalearn) grid ridge-head out="$(OUT)" $(ARGS)
	$(VENV)/bin/python results/ship_tuner.py "$(OUT)"

# Three workers keep two cores busy, because many tests wait for SLURM or for other processes.
test: $(VENV)/installed-dev  ## Run the tests
	$(VENV)/bin/python -m pytest --numprocesses=3 --dist=loadgroup $(ARGS)

lint: $(VENV)/installed-dev  ## Run ruff and mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: install  ## Write docs/settings.md from the code
	$(VENV)/bin/python docs/write_settings.py

# A Python's version and place, or nothing if it is too old or does not run.
identify = $(shell $(1) -c 'import os, sys; sys.version_info < (3, 15) or \
	sys.stdout.write("%d.%d " % sys.version_info[:2] + os.path.realpath(sys.base_prefix))' 2>/dev/null)
venv_python := $(call identify,$(VENV)/bin/python)
wanted_python := $(if $(filter file,$(origin PYTHON)),$(venv_python),$(call identify,$(PYTHON)))
venv_packages := $(wildcard $(VENV)/lib/python$(firstword $(venv_python))/site-packages)
# The environment is rebuilt if its Python is too old, gone or since upgraded, or if PYTHON names another.
ifneq ($(and $(venv_packages),$(venv_python)),$(or $(wanted_python),none))
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	$(if $(call identify,$(PYTHON)),,$(error metalearn needs Python 3.15 or later, which $(PYTHON) is not. \
		Name one, as in: make PYTHON=python3.15))
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV)

$(VENV)/installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(install) "$(TORCH)" --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(install) "$(TORCH)" --editable ".[dev]"
	touch $@
