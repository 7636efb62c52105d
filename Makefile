# Every target sets up what it needs in a virtual environment. Only Python 3.11+ is assumed.

PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= build/libraries
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip --quiet --disable-pip-version-check

export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1
# The tests start Python hundreds of times, and each would compile nnopt's source anew.
unexport PYTHONDONTWRITEBYTECODE

ON_A_DEVICE := test/unit/runtime/gpu test/unit/models/test_on_gpu.py
GPU_FUZZ := test/unit/test_fuzz.py::test_random_graphs_on_a_gpu
NVPTX_TESTS := test/unit/lowering/gpu test/unit/targets/test_nvptx.py test/unit/targets/test_nvptx_architectures.py

# With no network, name a Python that has the extras cuda, test and export, and nothing is installed.
ifndef GPU_PYTHON
GPU_PYTHON := $(BIN)/python
GPU_PACKAGES := $(VENV)/has-test $(VENV)/has-export $(VENV)/has-cuda
endif

.PHONY: demo test test-oldest test-models test-tensorflow test-install test-conformance conformance
.PHONY: fuzz lint format bench bench-cold-start bench-tensorflow bench-trees clean test-libraries
.PHONY: test-opencl test-ptx test-binding test-gpu bench-gpu test-torch bench-torch
.PHONY: bench-language-models bench-streams bench-layers bench-architectures
.PHONY: gpu-kit gpu-rehearsal
.PHONY: bench-microcontrollers

demo: $(VENV)/has-core
	"$(BIN)/python" examples/demo.py

test: $(VENV)/has-test $(VENV)/has-tensorflow $(VENV)/has-ptxas
	"$(BIN)/lit" --succinct --verbose test/filecheck
	"$(BIN)/pytest" -q --numprocesses auto --maxprocesses 4 --dist loadfile

# A sample of the tests on the oldest llvmlite and onnx that nnopt accepts. RELEASES tries others.
RELEASES ?= llvmlite==0.45.0 onnx==1.17.0
test-oldest: $(VENV)/has-test
	rm -rf build/oldest
	$(PIP) install --no-deps --target build/oldest $(RELEASES)
	PYTHONPATH=build/oldest "$(BIN)/pytest" -q \
		test/unit/test_dependency_ranges.py test/unit/targets/test_older_llvm.py

# The larger real models. Building them takes PyTorch, and about 3 GB of downloads and exports.
test-models: $(VENV)/has-test $(VENV)/has-export
	"$(BIN)/pytest" -q -m slow --deselect $(GPU_FUZZ) \
		$(addprefix --ignore ,test/unit/importers/tensorflow $(ON_A_DEVICE) $(NVPTX_TESTS))

# A model of every family in keras.applications, with random weights. It prints each one's error.
test-tensorflow: $(VENV)/has-test $(VENV)/has-tensorflow
	"$(BIN)/pytest" -q -m slow -rP test/unit/importers/tensorflow

# PyTorch's modules, exported programs and torch.compile. PyPI's build of PyTorch is several GB.
test-torch: $(VENV)/has-test $(VENV)/has-torch
	"$(BIN)/pytest" -q --numprocesses auto --maxprocesses 4 test/pytorch

# Libraries that use onnxruntime, unchanged, on it and on nnopt. ARGS="magika rapidocr" picks some.
test-libraries: $(LIBRARIES_VENV)/installed
	"$(LIBRARIES_VENV)/bin/python" test/libraries/run.py $(ARGS)

# The hard cases, real models and random graphs on OpenCL, and every schedule under Oclgrind.
test-opencl: $(VENV)/has-test
	NNOPT_TEST_TARGET=opencl "$(BIN)/pytest" -q -m "" $(ON_A_DEVICE) $(GPU_FUZZ)

# ptxas assembles the benchmark models and architectures, and the LLVM IR for NVPTX runs on the host.
test-ptx: $(VENV)/has-test $(VENV)/has-export $(VENV)/has-ptxas
	"$(BIN)/pytest" -q -m "" $(NVPTX_TESTS)

# The CUDA runtime through real pycuda, over a stand-in for the driver. It needs a C++ compiler.
test-binding: $(VENV)/has-test build/binding/python
	NNOPT_TEST_TARGET=cuda "$(BIN)/pytest" -q test/binding test/unit/runtime/gpu

test-gpu: $(GPU_PACKAGES)
	NNOPT_TEST_TARGET=cuda "$(GPU_PYTHON)" -m pytest -q -m "" $(ON_A_DEVICE) $(GPU_FUZZ)

# All that an offline GPU machine lacks, and one command to run there. See docs/gpu-kit.md.
KIT_PYTHON ?= PYENV_VERSION=3.12 python3.12
KIT_WORK ?= build/gpu-kit-work
gpu-kit: $(KIT_WORK)/pycuda/wheel
	"$(KIT_WORK)/venv/bin/python" test/gpu_kit/pack.py build/gpu-kit --pycuda $< \
		--downloads $(KIT_WORK)/downloads

# The kit alone, over the stand-in driver, in a Python that has only what such a machine has.
KIT_MACHINE ?= torch==2.11.0 onnx==1.23.* onnxruntime==1.30.* llvmlite==0.47.0
gpu-rehearsal: gpu-kit $(KIT_WORK)/machine/installed
	NNOPT_BINDING_DIR=$(KIT_WORK)/pycuda "$(KIT_WORK)/machine/bin/python" \
		test/gpu_kit/rehearse.py build/gpu-kit build/gpu-rehearsal $(ARGS)

# All of ONNX's node cases. It rewrites docs/operators.md and the list of misses that CI holds to.
conformance: $(VENV)/has-test
	"$(BIN)/python" test/conformance/run.py --record

# The same cases, failing if one misses that did not before.
test-conformance: $(VENV)/has-test
	"$(BIN)/python" test/conformance/run.py

# Random graphs against an outside reference, then damaged files. ARGS="--seed 2" tries others.
fuzz: $(VENV)/has-test $(VENV)/has-tensorflow
	"$(BIN)/python" test/fuzz/run.py --graphs 10000 --quantized 1000 --images 500 --int16 500 $(ARGS)
	"$(BIN)/python" test/fuzz/run.py --dynamic 1000 $(ARGS)
	"$(BIN)/python" test/fuzz/run.py --mutations 5000 $(ARGS)
	"$(BIN)/python" test/fuzz/run.py --tensorflow 1000 $(ARGS)

# Installs outside the checkout, from a wheel and from the last commit, and runs the demo.
test-install:
	PYTHON="$(PYTHON)" bash test/install.sh

# The GGUF reader is checked against the types of the class that it extends.
lint: $(VENV)/has-lint $(VENV)/has-llm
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

# Single layers beside onnxruntime. ARGS="'conv*' --fixed --threads 1" picks some, and other settings.
bench-layers: $(VENV)/has-test
	"$(BIN)/python" -m bench.layers $(ARGS)

bench-architectures: $(VENV)/has-bench $(VENV)/has-export
	$(PIP) --quiet uninstall --yes openvino-telemetry
	"$(BIN)/python" -m bench.architecture_speed $(ARGS)

bench-cold-start: $(VENV)/has-bench $(VENV)/has-export
	"$(BIN)/python" -m bench.cold_start $(ARGS)

# GGUF files beside llama.cpp, which pip compiles in about ten minutes. ARGS names the files.
bench-language-models: $(VENV)/has-llm
	$(PIP) install llama-cpp-python
	"$(BIN)/python" -m bench.language_models $(ARGS)

# ONNX decoders with state="auto", beside onnxruntime. ARGS names the files.
bench-streams: $(VENV)/has-test
	"$(BIN)/python" -m bench.streams $(ARGS)

# The MLPerf Tiny models on boards under QEMU. ARGS names their folder.
bench-microcontrollers: $(VENV)/has-test
	"$(BIN)/python" -m bench.microcontrollers $(ARGS)

bench-trees: $(VENV)/has-test
	"$(BIN)/python" -m bench.trees $(ARGS)

bench-tensorflow: $(VENV)/has-tensorflow
	"$(BIN)/python" -m bench.keras_models $(ARGS)

# Inductor needs a C++ compiler.
bench-torch: $(VENV)/has-export $(VENV)/has-bench
	"$(BIN)/python" -m bench.pytorch $(ARGS)

bench-gpu: $(GPU_PACKAGES)
	"$(GPU_PYTHON)" -m bench.gpu $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/has-core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

$(VENV)/has-ptxas: $(VENV)/has-core
	$(PIP) install --no-deps nvidia-cuda-nvcc==13.0.88
	touch $@

$(LIBRARIES_VENV)/installed: pyproject.toml test/libraries/requirements.txt
	$(PYTHON) -m venv $(@D)
	"$(@D)/bin/python" -m pip --quiet --disable-pip-version-check install --editable . \
		--requirement test/libraries/requirements.txt
	touch $@

build/binding/python: test/binding/build_pycuda.sh | $(VENV)/has-core
	PYTHON="$(BIN)/python" bash $< $(@D)
	touch $@

$(KIT_WORK)/pycuda/wheel: test/binding/build_pycuda.sh
	$(KIT_PYTHON) -m venv $(KIT_WORK)/venv
	PYTHON="$(abspath $(KIT_WORK))/venv/bin/python" bash $< $(@D) 1

$(KIT_WORK)/machine/installed:
	$(KIT_PYTHON) -m venv --clear $(@D)
	"$(@D)/bin/python" -m pip --quiet --disable-pip-version-check install --no-compile $(KIT_MACHINE)
	"$(@D)/bin/python" -m pip --quiet --disable-pip-version-check install --no-deps \
		nvidia-cuda-nvcc==13.0.88
	touch $@

$(VENV)/has-%: $(VENV)/has-core
	$(PIP) install --editable ".[$*]"
	touch $@
