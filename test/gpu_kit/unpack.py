"""Checking the machine, and installing what it lacks into a scratch folder, with no index."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

BROUGHT_BY_THE_MACHINE = ("numpy", "onnx", "onnxruntime", "torch")


class KitError(Exception):
    """The kit cannot run here, and the message says why."""


def installed(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_machine(kit, contents):
    if (python := "{}.{}".format(*sys.version_info)) != contents["python"]:
        raise KitError(
            f"the kit is for Python {contents['python']}, and {sys.executable} is {python}; "
            f"set PYTHON to another, or build the kit with KIT_PYTHON=python{python}"
        )
    if missing := [name for name in BROUGHT_BY_THE_MACHINE if not installed(name)]:
        raise KitError(
            f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one that has them"
        )
    oldest = contents["llvmlite"].partition(",")[0]
    version = installed("llvmlite")
    if not any(kit.glob("wheels/llvmlite-*.whl")) and (
        version is None or _release(version) < _release(oldest.partition(">=")[2])
    ):
        raise KitError(
            f"nnopt needs {contents['llvmlite']}, and {sys.executable} has {version or 'none'}. "
            f"The kit leaves it out for its size; put a wheel of it into {kit / 'wheels'}"
        )
    return oldest  # A release newer than nnopt accepts is worth trying.


def _release(version):
    return [int(number) for number in version.split(".")[:2]]


def unpack(kit, contents, site):
    """Install nnopt, and each package that the machine lacks or has in a release that won't do."""
    llvmlite = check_machine(kit, contents)
    if site.exists():
        return
    wanted = [llvmlite, *contents["requirements"]]
    report = _pip(kit, "--dry-run", "--report", "-", "--find-links", kit / "wheels", *wanted)
    wheels = [entry["download_info"]["url"] for entry in json.loads(report)["install"]]
    draft = site.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    _pip(kit, "--no-deps", "--no-compile", "--target", draft, *wheels, *kit.glob("wheels/nnopt-*"))
    draft.rename(site)


def _pip(kit, *arguments):
    (pip,) = kit.glob("wheels/pip-*.whl")
    options = ["--isolated", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
    done = subprocess.run(
        [sys.executable, pip / "pip", *options, "install", "--no-index", *arguments],
        env=os.environ | {"PIP_CONFIG_FILE": os.devnull},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise KitError(f"the kit's packages do not fit this machine's:\n{done.stderr.strip()}")
    return done.stdout
