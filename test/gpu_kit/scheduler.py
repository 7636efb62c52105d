"""Running cases in processes side by side, until they or the time run out.

A failed kernel breaks CUDA for its whole process, so a process ends at its first failure, and
the cases that it has not reached go to a new one.
"""

import itertools
import os
import shutil
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress

import results as records

POLL_SECONDS = 0.1


def find_sanitizer():
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which(f"{toolkit}/bin/compute-sanitizer")


class Worker:
    """A process of pytest. The plugin `reporter` writes each case's result to a file."""

    def __init__(self, stage, cases, command, environment, files):
        self.stage, self.left = stage, list(cases)
        self._reports, self._output = files.with_suffix(".jsonl"), files.with_suffix(".log")
        self._reports.write_text("")
        self._seen, self._since = 0, time.monotonic()
        if stage.sanitizer:
            options = ["--tool", stage.sanitizer, "--error-exitcode", "1", "--print-limit", "5"]
            command = [find_sanitizer(), *options, "--launch-timeout", "0", *command]
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                [*command, *cases],
                env=environment | {"KIT_REPORTS": str(self._reports)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def kill(self):
        """End the process and those that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def poll(self, results):
        """Record what has ended, and tell whether the process has."""
        status, limit = self._process.poll(), self.stage.seconds[1]
        reports = records.read(self._reports)
        # A sanitizer gives its verdict when the process ends.
        for report in (
            reports[self._seen :] if status is not None or not self.stage.sanitizer else ()
        ):
            if self.stage.sanitizer and status:
                report |= self._sanitizers_verdict(report["text"])
            results.add(self.stage.name, **report)
            self.left.remove(report["case"])
            self._seen, self._since = self._seen + 1, time.monotonic()
        seconds = time.monotonic() - self._since
        if status is None and seconds < limit:
            return False
        self.kill()
        has_said_why = status is not None and reports and reports[-1]["outcome"] == "failed"
        if self.left and not has_said_why:
            why = f"it took over {limit} s" if status is None else f"it ended with status {status}"
            verdict = {"outcome": "failed", "text": f"{self._text()[-4000:]}\n{why}"}
            if self.stage.sanitizer and status is not None:
                verdict = self._sanitizers_verdict(verdict["text"])
            results.add(self.stage.name, self.left.pop(0), seconds=seconds, **verdict)
        return True

    def _text(self):
        return self._output.read_text(errors="replace")

    def _sanitizers_verdict(self, text):
        said = [line for line in self._text().splitlines() if line.startswith("========= ")]
        if any("Device not supported" in line for line in said):
            return {"outcome": "skipped", "text": "compute-sanitizer does not support this device"}
        findings = [line for line in said if "Host Frame" not in line]
        return {"outcome": "failed", "text": "\n".join([text, *findings[:40], *findings[-1:]])}


class Scheduler:
    def __init__(self, command, environment, folder, results, jobs, deadline):
        self._command, self._environment = command, environment
        self._files = (folder / f"{os.getpid()}-{number}" for number in itertools.count())
        self._results, self._jobs, self._deadline = results, jobs, deadline

    def run(self, plan):
        """`plan` maps stages to their cases. A stage starts as soon as the last has a free job."""
        queue, workers = deque(self._batches(plan)), []
        try:
            while time.monotonic() < self._deadline:
                while queue and self._may_start(queue[0][0], workers):
                    batch = queue.popleft()
                    workers.append(
                        Worker(*batch, self._command, self._environment, next(self._files))
                    )
                if not workers:
                    return
                time.sleep(POLL_SECONDS)
                for worker in [worker for worker in workers if worker.poll(self._results)]:
                    workers.remove(worker)
                    if worker.left:
                        queue.appendleft((worker.stage, worker.left))
        finally:
            for worker in workers:  # Their unfinished cases are left for the next run.
                worker.kill()

    def _batches(self, plan):
        for stage, cases in plan.items():
            if stage.sanitizer and not find_sanitizer():
                for case in cases:
                    self._results.add(stage.name, case, "skipped", text="no compute-sanitizer")
                continue
            size = max(1, min(stage.batch, len(cases) // self._jobs))
            yield from (
                (stage, cases[start : start + size]) for start in range(0, len(cases), size)
            )

    def _may_start(self, stage, workers):
        return (
            len(workers) < self._jobs
            and self._deadline - time.monotonic() >= stage.seconds[0]
            and all(worker.stage.is_timed == stage.is_timed for worker in workers)
        )
