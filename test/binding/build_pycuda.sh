#!/usr/bin/env bash
# Builds pycuda on a machine with no CUDA toolkit and no driver: a wheel in $1/wheel, installed
# in $1/python. It needs no library of NVIDIA's but the driver. $2 is the optimisation level.
# The headers come from NVIDIA's wheels. The library that it links against is empty, because the
# linker only needs its name: the stand-in takes its place when the tests run.
set -euo pipefail

python=${PYTHON:-python3}
mkdir -p "$1"
folder=$(cd "$1" && pwd)
pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

pip install --no-deps --target "$folder/toolkit" --upgrade \
    nvidia-cuda-runtime==13.0.88 nvidia-cuda-profiler-api==13.0.85
pip download --no-deps --no-binary pycuda pycuda==2026.1
tar -xf pycuda-*.tar.gz --strip-components 1
mkdir driver
"${CC:-cc}" -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o driver/libcuda.so

# Without optimisation the build takes a fraction of the time, and makes the same calls.
cat > siteconf.py <<SETTINGS
CUDA_ROOT = "$folder/toolkit/nvidia/cu13"
CUDA_ENABLE_CURAND = False
CXXFLAGS = ["-O${2:-0}", "-g0", "-w"]
LDFLAGS = ["-s", "-L$work/driver", "-Wl,--push-state,--no-as-needed,-lcuda,--pop-state"]
SETTINGS
rm -rf "$folder/wheel"
pip wheel --no-deps --wheel-dir "$folder/wheel" .
pip install --no-deps --target "$folder/python" --upgrade "$folder"/wheel/*.whl
