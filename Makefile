PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
PORT ?= 8080
IN_PARALLEL := --quiet --numprocesses 2 --dist loadgroup
# The tests whose results depend on the versions of the libraries.
CLOSE_TO_LIBRARIES := arrow cli convert inputs metadata parquet spec storage airflow/test_parsing.py \
	insight/test_tokens.py reader/test_scan.py reader/test_pieces.py test_right_values.py
# Where the store matters most. With ON_S3=tests, every test of logic runs on the S3 servers.
ON_S3 ?= $(addprefix tests/,storage upkeep repo/test_races.py pipeline/test_recovery.py airflow/test_runs.py)

export AIRFLOW_HOME := $(CURDIR)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo up test test-slow test-lowest test-s3 test-e2e soak lint bench bench-quick

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/installed-extra: .venv/installed requirements-extra.txt
	$(BIN)/pip install --quiet --requirement requirements-extra.txt --constraint requirements.txt
	touch $@

# litdata asks for torchvision, which it needs only for images. A build that does not fit PyTorch's breaks the trainers.
.venv/installed-peers: .venv/installed-extra requirements-peers.txt
	$(BIN)/pip install --quiet --requirement requirements-peers.txt --constraint requirements.txt
	$(BIN)/pip uninstall --quiet --yes torchvision
	touch $@

.venv/old-readers/installed: .venv/installed requirements-old-readers.txt
	$(PYTHON) -m venv .venv/old-readers
	.venv/old-readers/bin/pip install --quiet --requirement requirements-old-readers.txt
	touch $@

.venv/spark/installed: .venv/installed requirements-spark.txt
	$(PYTHON) -m venv .venv/spark
	.venv/spark/bin/pip install --quiet --requirement requirements-spark.txt
	touch $@

.venv/trainers/installed: .venv/installed requirements-trainers.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/trainers --requirement requirements-trainers.txt
	touch $@

.venv/lowest/installed: requirements-lowest.txt pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/pip install --quiet --requirement requirements-lowest.txt
	.venv/lowest/bin/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	@$(BIN)/python -m scripts.demo

up: install
	@exec $(BIN)/python -m scripts.up --port $(PORT)

test: install
	$(BIN)/pytest $(IN_PARALLEL)

test-slow: install
	$(BIN)/pytest $(IN_PARALLEL) -m "slow and not e2e and not s3"

test-lowest: .venv/lowest/installed
	.venv/lowest/bin/pytest $(IN_PARALLEL) $(addprefix tests/,$(CLOSE_TO_LIBRARIES))

# Needs `weed` and `minio` on the PATH; see docs/development.md.
test-s3: install
	$(BIN)/pytest $(IN_PARALLEL) -m "s3 and not e2e" $(ON_S3)

# Needs PostgreSQL, Redis, Chromium, Java and `minio` on the machine; see docs/development.md.
test-e2e: .venv/installed-extra .venv/old-readers/installed .venv/spark/installed .venv/trainers/installed
	$(BIN)/pytest $(IN_PARALLEL) -m "e2e and not s3"

soak: install
	$(BIN)/python -m tests.simulation --schedules 10000
	$(BIN)/python -m tests.histories --histories 2000

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/lint_selection.py

# PARTS="encode read" runs only those.
bench: .venv/installed-peers .venv/trainers/installed
	$(BIN)/python -m benchmarks $(PARTS)

bench-quick: .venv/installed-extra
	ROUNDS=1 $(BIN)/python -m benchmarks encode files
