"""The stages of a run on a GPU, most important first. Each is a selection of pytest's cases."""

from dataclasses import dataclass

OWN_CASES = [f"test/gpu_kit/cases/{name}.py" for name in ("kernels", "architectures", "speed")]
HARD_CASES = "test/unit/models/test_on_gpu.py"
RUNTIME = "test/unit/runtime/gpu/"

COLLECTED = (*OWN_CASES, HARD_CASES, RUNTIME)
IGNORED = (f"{RUNTIME}test_opencl.py", f"{RUNTIME}test_oclgrind.py")


@dataclass(frozen=True)
class Stage:
    name: str
    patterns: tuple[str, ...]
    """These match the ids of its cases, and put them in order. Only `*` is special."""
    rehearsed: slice | tuple[str, ...]
    """A rehearsal takes this slice of the cases, or those that match."""
    batch: int = 1
    """One process runs up to this many cases, but ends at the first that fails."""
    seconds: tuple[int, int] = (10, 180)
    """A case starts only if the first number of seconds is left, and fails after the second."""
    sanitizer: str | None = None
    is_timed: bool = False
    """No process of another stage runs beside it."""


def _sanitized(tool):
    return Stage(tool, ("*::test_sanitized[*",), slice(1), sanitizer=tool, seconds=(30, 240))


SMOKE = Stage("smoke", ("*::test_smoke_*",), slice(None))

STAGES = (
    SMOKE,
    Stage(
        "hard-cases",
        (
            *("*::test_schedule[*", "*::test_tile[*", f"{HARD_CASES}::test_hard_case[*-3]"),
            "*::test_driver_*",
            *(f"{RUNTIME}*", f"{HARD_CASES}::test_hard_case*", HARD_CASES),
        ),
        slice(None, None, 9),
        batch=12,
    ),
    Stage(
        "architectures",
        ("*::test_architecture[*-fixed]", "*::test_architecture[*", "*/architectures.py"),
        ("*[resnet50-fixed]", "*[llama-decode-fixed]"),
        seconds=(60, 420),
    ),
    _sanitized("memcheck"),
    _sanitized("racecheck"),
    Stage(
        "benchmark",
        ("*::test_speed[*", "*/speed.py"),
        ("*[minilm-float32]", "*[product-tf32]"),
        seconds=(180, 480),
        is_timed=True,
    ),
)
