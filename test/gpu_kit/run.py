"""Test nnopt on this machine's GPU, most important cases first. See README.md in the kit.

It ends with status 0 if all has passed, 1 if a case has failed, 2 if it cannot run here, and 3 if
nothing has failed but cases are left for another run.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

import results as records
from scheduler import Scheduler
from stages import COLLECTED, IGNORED, SMOKE, STAGES
from unpack import KitError, unpack

KIT = Path(__file__).resolve().parents[2]

PYTEST = [
    *(sys.executable, "-m", "pytest", "-p", "reporter", "-p", "no:cacheprovider"),
    *("-q", "-m", "", "--tb=short"),
    *("-W", "ignore::DeprecationWarning"),  # The machine's packages are of any release.
]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="stages, or parts of the names of cases; all by default")
    add("--out", type=Path, default=Path("gpu-results"), help="the folder for the two result files")
    add("--resume", type=Path, metavar="FILE", help="the results.jsonl of an earlier run")
    add("--again", action="store_true", help="also run the chosen cases that have a result")
    add("--minutes", type=float, default=9, help="stop after so long, and leave the rest")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    add("--list", action="store_true", help="print the cases that would run")
    add("--stand-in", type=Path, metavar="FOLDER", help="rehearse, with the libcuda.so.1 there")
    add("--whole", action="store_true", help="rehearse every case, and not a sample")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def environment_for(scratch, stand_in):
    def ahead_of(name, *folders):
        return {name: os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])}

    paths = [scratch / "site", KIT, KIT / "test/support", KIT / "test/gpu_kit"]
    environment = os.environ | ahead_of("PYTHONPATH", *paths)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {
        "PYTHONWARNINGS": "error:internal error",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "KIT_SCRATCH": str(scratch),
        "NNOPT_TEST_TARGET": "cuda",
        "NNOPT_CACHE_SIZE": "0",
        "NNOPT_MODEL_CACHE": str(scratch / "models"),
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        # The jobs use the cores.
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
        **dict.fromkeys(("NNOPT_COMPILE_JOBS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }
    if stand_in:
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        environment |= ahead_of("LD_LIBRARY_PATH", stand_in)
        environment["KIT_STAND_IN"] = str(stand_in / "libcuda.so.1")
    return environment


def collect(scratch, environment):
    """Return the ids of all the cases, and the error of each file that cannot be imported."""
    listing = scratch / "cases.jsonl"
    if not listing.exists():
        (draft := listing.with_suffix(".draft")).write_text("")
        options = ["--collect-only", *(f"--ignore={path}" for path in IGNORED), *COLLECTED]
        done = subprocess.run(
            [*PYTEST, *options],
            env=environment | {"KIT_REPORTS": str(draft)},
            capture_output=True,
            text=True,
        )
        if not matching(SMOKE.patterns, [record["case"] for record in records.read(draft)]):
            raise KitError(
                f"the cases cannot be loaded:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
            )
        draft.replace(listing)
    return {record["case"]: record.get("text") for record in records.read(listing)}


def matching(patterns, cases):
    forms = [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
    return list(dict.fromkeys(x for form in forms for x in cases if re.fullmatch(form, x)))


def cases_of(stage, cases, is_sample):
    found = matching(stage.patterns, cases)
    if not is_sample:
        return found
    is_slice = isinstance(stage.rehearsed, slice)
    sample = found[stage.rehearsed] if is_slice else matching(stage.rehearsed, found)
    return [x for x in found if x in sample or cases[x]]


def chosen(plan, words):
    def fits(word, stage, case):
        return word == stage.name if word in [x.name for x in STAGES] else word in case

    for word in words:
        if not any(fits(word, stage, case) for stage in plan for case in plan[stage]):
            names = ", ".join(stage.name for stage in STAGES)
            raise KitError(f"no case has '{word}' in its name, and the stages are {names}")
    return {
        stage: [x for x in cases if not words or any(fits(word, stage, x) for word in words)]
        for stage, cases in plan.items()
    }


def run(options):
    deadline = time.monotonic() + 60 * options.minutes
    if not (KIT / "kit.json").exists():
        raise KitError("this runs from a kit; `make gpu-kit` builds one")
    contents = json.loads((KIT / "kit.json").read_text())
    stand_in, stages = options.stand_in and options.stand_in.resolve(), STAGES
    if stand_in:
        os.environ["PATH"] = f"{stand_in}{os.pathsep}{os.environ['PATH']}"
        stages = [replace(stage, seconds=(10, 3600)) for stage in STAGES]  # The host is slow.
    results = records.Results(
        options.out.resolve(), options.resume, contents["digest"], bool(stand_in)
    )
    scratch = scratch_folder(contents["digest"])
    unpack(KIT, contents, scratch / "site")
    os.chdir(KIT)
    environment = environment_for(scratch, stand_in)
    cases = collect(scratch, environment)
    is_sample = bool(stand_in) and not (options.whole or options.only)
    plan = {stage: cases_of(stage, cases, is_sample) for stage in stages}
    if empty := [stage.name for stage in plan if not plan[stage]]:
        raise KitError(f"stages.py selects no case for {', '.join(empty)}")
    selection = chosen(plan, options.only)
    pending = {
        stage: [x for x in names if options.again or not results.outcome(stage.name, x)]
        for stage, names in selection.items()
    }
    smoke, *rest = plan
    if any(pending.values()):  # This may be another machine, or one that has been mended.
        pending[smoke] = selection[smoke]
    if options.list:
        print(*(f"{stage.name} {x}" for stage in pending for x in pending[stage]), sep="\n")
        return 0
    for stage, names in pending.items():
        for broken in [name for name in names if cases[name]]:
            results.add(stage.name, broken, "failed", text=cases[broken])
            names.remove(broken)
    count = sum(map(len, pending.values()))
    print(f"Kit {contents['digest']} of {contents['commit']}: {count} cases to run", flush=True)

    scheduler = Scheduler([*PYTEST, "-x"], environment, scratch, results, options.jobs, deadline)
    try:
        scheduler.run({smoke: pending[smoke]})
        if {results.outcome(smoke.name, x) for x in selection[smoke]} != {"failed"}:
            scheduler.run({stage: pending[stage] for stage in rest})
        elif any(selection[stage] for stage in rest):
            print(
                "The smoke tests have failed, so nothing else ran. Name stages to run them anyway."
            )
    finally:
        print(results.summarize({stage.name: names for stage, names in plan.items()}), flush=True)
    outcomes = {results.outcome(stage.name, x) for stage in selection for x in selection[stage]}
    if None in outcomes:
        print(
            f"To go on, run it again, on another machine with --resume {options.out}/results.jsonl"
        )
    return 1 if "failed" in outcomes else 3 if None in outcomes else 0


def scratch_folder(digest):
    """What is unpacked there depends on the kit, and on what this Python has already."""
    key = zlib.crc32(sys.prefix.encode())
    folder = Path(tempfile.gettempdir(), f"nnopt-gpu-kit-{digest}-{key:08x}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise KitError(f"{folder} is another user's; set TMPDIR")
    return folder


def main():
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return run(parse_arguments())
    except KitError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
