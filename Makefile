# Every target sets up what it needs in a virtual environment. Only Python 3.11+ is assumed.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip --quiet --disable-pip-version-check

export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-models test-tensorflow test-install test-conformance conformance
.PHONY: fuzz lint format bench bench-tensorflow clean

demo: $(VENV)/has-core
	"$(BIN)/python" examples/demo.py

test: $(VENV)/has-test $(VENV)/has-tensorflow
	"$(BIN)/lit" --succinct --verbose test/filecheck
	"$(BIN)/pytest" -q --numprocesses auto --maxprocesses 4 --dist loadfile

# The larger real models. Building them takes PyTorch, and about 3 GB of downloads and exports.
test-models: $(VENV)/has-test $(VENV)/has-export
	"$(BIN)/pytest" -q -m slow --ignore test/unit/tensorflow

# A model of every family in keras.applications, with random weights. It prints each one's error.
test-tensorflow: $(VENV)/has-test $(VENV)/has-tensorflow
	"$(BIN)/pytest" -q -m slow -rP test/unit/tensorflow

# All of ONNX's node cases. It rewrites docs/operators.md and the list of misses that CI holds to.
conformance: $(VENV)/has-test
	"$(BIN)/python" test/conformance/run.py --record

# The same cases, failing if one misses that did not before.
test-conformance: $(VENV)/has-test
	"$(BIN)/python" test/conformance/run.py

# Random graphs against an outside reference, then damaged files. ARGS="--seed 2" tries others.
fuzz: $(VENV)/has-test $(VENV)/has-tensorflow
	"$(BIN)/python" test/fuzz/run.py --graphs 10000 --mutations 5000 $(ARGS)
	"$(BIN)/python" test/fuzz/run.py --tensorflow 1000 $(ARGS)

# Installs outside the checkout, from a wheel and from the last commit, and runs the demo.
test-install:
	PYTHON="$(PYTHON)" bash test/install.sh

lint: $(VENV)/has-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	mkdir -p build/typing && ln -sfn ../../src build/typing/nnopt
	"$(BIN)/mypy" -p nnopt
	PYTHONPATH=build/typing "$(BIN)/lint-imports"

format: $(VENV)/has-lint
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

bench: $(VENV)/has-bench $(VENV)/has-export
	$(PIP) --quiet uninstall --yes openvino-telemetry
	"$(BIN)/python" -m bench $(ARGS)

bench-tensorflow: $(VENV)/has-tensorflow
	"$(BIN)/python" -m bench.keras_models $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/has-core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-core
	$(PIP) install --editable ".[$*]"
	touch $@
