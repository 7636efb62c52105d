"""Running Python in a process of its own, with the test helpers importable."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(*arguments, timeout=120, **options):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
