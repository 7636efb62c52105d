"""The file of results, with one line of JSON to a case, and its summary.

A line is written as soon as its case ends. The file is all that a later run needs to resume.
"""

import json
import os
import time
from collections import Counter
from contextlib import suppress

from unpack import KitError

STAND_IN = "REHEARSAL over a stand-in for the driver: nothing ran on a GPU, and nothing was timed."


def read(path):
    """A run that was killed may have left half a line."""
    records = []
    for line in path.read_text().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class Results:
    def __init__(self, folder, earlier, kit, is_rehearsal):
        self._path, self._summary = folder / "results.jsonl", folder / "summary.txt"
        self._label = {"kit": kit, "stand_in": is_rehearsal}
        if earlier and not earlier.is_file():
            raise KitError(f"there is no file {earlier} to resume from")
        sources = [path for path in (earlier, self._path) if path and path.exists()]
        lines = dict.fromkeys(json.dumps(record) for path in sources for record in read(path))
        records = [json.loads(line) for line in lines]
        if any(record["stand_in"] != is_rehearsal for record in records):
            raise KitError("results of a GPU and of a rehearsal cannot mix; choose another --out")
        self._latest = {(record["stage"], record["case"]): record for record in records}
        folder.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".draft")
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self._path)

    def add(self, stage, case, outcome, seconds=0.0, text="", facts=None):
        """`outcome` is passed, skipped or failed. `facts` are what the case found out."""
        record = {"stage": stage, "case": case, "outcome": outcome, "seconds": round(seconds, 1)}
        record |= {
            "at": round(time.time()),
            "text": text[-6000:],
            "facts": facts or {},
            **self._label,
        }
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._latest[stage, case] = record
        if outcome == "failed":
            print(f"FAILED {stage} {_headline(record)}", flush=True)

    def outcome(self, stage, case):
        """Give None for a case that is still to run. Another kit tries again what did not pass."""
        record = self._latest.get((stage, case))
        if record and (record["outcome"] == "passed" or record["kit"] == self._label["kit"]):
            return record["outcome"]
        return None

    def summarize(self, plan):
        """`plan` maps each stage's name to its cases. Write the summary, and return it."""
        lines, notes, table = [STAND_IN] * self._label["stand_in"], [], []
        for stage, cases in plan.items():
            counts = Counter(self.outcome(stage, case) or "left" for case in cases)
            for case in filter(lambda case: self.outcome(stage, case), cases):
                record = self._latest[stage, case]
                is_older = record["kit"] != self._label["kit"]
                counts["older"] += is_older
                if "summary" in record["facts"]:
                    notes.append(record["facts"]["summary"] + " (by an earlier kit)" * is_older)
                if record["outcome"] != "passed":
                    lines.append(f"{record['outcome']} {stage} {_headline(record)}")
            table.append(
                f"{stage:14}"
                + "".join(f"{counts[x]:5} {x}" for x in ("passed", "failed", "skipped", "left"))
                + f"  ({counts['older']} passed with an earlier kit)" * bool(counts["older"])
            )
        text = "\n".join([*lines, *notes, *table, *[STAND_IN] * self._label["stand_in"]])
        self._summary.write_text(text + "\n")
        return text


def _headline(record):
    lines = record["text"].strip().splitlines() or [""]
    errors = [line[1:].strip() for line in lines if line.startswith("E ") and line[1:].strip()]
    return f"{record['case'].rpartition('/')[2]}: {(errors or lines[-1:])[0][:160]}"
