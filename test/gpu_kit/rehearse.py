"""Run a copy of the kit as a GPU machine would, but over the stand-in for the driver.

It runs on a Python that has only what such a machine has. One run does the smoke test, and a
second resumes from its results with nothing unpacked, as if on another machine.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import cuda_stand_in

SANITIZER = """#!/bin/sh
# This stands in for compute-sanitizer, and checks nothing.
while [ "${1#--}" != "$1" ]; do shift 2; done
exec "$@"
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("out", type=Path, help="the folder for the results")
    options, for_the_kit = parser.parse_known_args()
    out = options.out.resolve()
    (out / "results.jsonl").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(options.kit, folder / "kit")
        (driver := folder / "driver").mkdir()
        cuda_stand_in.build(driver)
        (driver / "compute-sanitizer").write_text(SANITIZER)
        (driver / "compute-sanitizer").chmod(0o755)

        def run(machine, *arguments):
            (home := folder / machine).mkdir()
            bare = {"PATH": "/usr/bin:/bin", "HOME": home, "TMPDIR": home, "PYTHON": sys.executable}
            command = ["sh", folder / "kit/run", "--stand-in", driver, *arguments]
            return subprocess.run(command, cwd=home, env=bare).returncode

        if status := run("first", "smoke"):
            return status
        earlier = folder / "first/gpu-results/results.jsonl"
        return run("second", "--resume", earlier, "--out", out, "--minutes", "600", *for_the_kit)


if __name__ == "__main__":
    sys.exit(main())
