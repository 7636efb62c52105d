"""Fill a folder with all that an offline GPU machine lacks to test nnopt. See docs/gpu-kit.md.

It must run on the Python that the machine has, as pip picks wheels for the running one.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

MOST_BYTES = 50 << 20

THE_MACHINES_OWN = ("llvmlite", "numpy", "onnx", "protobuf", "sympy", "mpmath")
"""These are too large to carry, or come with PyTorch or onnx."""

WHEEL_SOURCES = ("src", "pyproject.toml", "README.md")
TEST_SOURCES = (
    *("pyproject.toml", "bench", "examples", "test/gpu_kit", "test/support"),
    *("test/unit/conftest.py", "test/unit/models/test_on_gpu.py", "test/unit/runtime/gpu"),
)


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *map(str, arguments)], check=True)


def git(*arguments):
    return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True)


def copy_sources(paths, folder):
    """Copy the files as they are now, committed or not, and return a digest of them."""
    digest = hashlib.sha256()
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths)
    for name in sorted(names.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
            digest.update(name.encode() + (ROOT / name).read_bytes())
    return digest.digest()


def fetch(ours, others, pycuda, folder):
    """Download the wheels, unless the folder was filled for the same requirements."""
    wanted = ["pip", *ours, *(line.replace(">=", "==") for line in others)]
    stamp = folder / "requirements.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        pip("download", "--only-binary=:all:", "--find-links", pycuda, "--dest", folder, *wanted)
        stamp.write_text(json.dumps(wanted))
    return [x for x in folder.glob("*.whl") if x.name.split("-")[0].lower() not in THE_MACHINES_OWN]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--pycuda", type=Path, required=True, help="the folder with its wheel")
    parser.add_argument("--downloads", type=Path, required=True, help="kept for the next time")
    options = parser.parse_args()

    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (HERE / "requirements.txt").read_text().splitlines()
    others = [line for line in lines if not line.startswith("#")]
    (llvmlite,) = (line for line in ours if line.startswith("llvmlite"))
    ours.remove(llvmlite)
    wheels = fetch(ours, others, options.pycuda, options.downloads)

    kit = options.kit
    if kit.exists() and any(kit.iterdir()) and not (kit / "wheels").is_dir():
        sys.exit(f"error: {kit} holds something other than a kit")
    shutil.rmtree(kit, ignore_errors=True)
    (kit / "wheels").mkdir(parents=True)
    for wheel in wheels:
        shutil.copy(wheel, kit / "wheels")
    with tempfile.TemporaryDirectory() as folder:  # setuptools would add what it built earlier.
        digest = copy_sources(WHEEL_SOURCES, Path(folder))
        pip("wheel", "--no-deps", "--wheel-dir", kit / "wheels", folder)
    digest += copy_sources(TEST_SOURCES, kit)
    digest += " ".join(sorted(wheel.name for wheel in wheels)).encode()
    contents = {
        "digest": hashlib.sha256(digest).hexdigest()[:12],
        "commit": git("describe", "--always", "--dirty").strip(),
        "python": "{}.{}".format(*sys.version_info),
        "llvmlite": llvmlite,
        "requirements": [*ours, *others],
    }
    (kit / "kit.json").write_text(json.dumps(contents, indent=2))
    shutil.copy(ROOT / "docs/gpu-kit.md", kit / "README.md")
    (kit / "run").write_text(
        '#!/bin/sh\nexec "${PYTHON:-python3}" -B "$(dirname "$0")/test/gpu_kit/run.py" "$@"\n'
    )
    (kit / "run").chmod(0o755)

    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"{kit} holds {size / 2**20:.1f} MiB. On the GPU machine: sh {kit}/run")
    if size > MOST_BYTES:
        sys.exit(f"error: a kit must stay under {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
