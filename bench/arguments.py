"""The options that the benchmarks share."""

import argparse
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path


def add_timing_options(
    parser: argparse.ArgumentParser, threads: Sequence[int] = (1, 2), rounds: int = 21
) -> None:
    possible = dict.fromkeys(min(count, os.cpu_count() or 1) for count in threads)
    parser.add_argument(
        "--threads",
        type=_counts,
        default=",".join(map(str, possible)),
        metavar="N,N",
        help="thread counts (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds",
        type=_count,
        default=rounds,
        metavar="N",
        help="paired rounds (default: %(default)s)",
    )


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_file, metavar="FILE", help="also write every figure here")


def _file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"'{text}' is not a file in a folder that exists")
    return path


def check_names(
    parser: argparse.ArgumentParser, names: Iterable[str], known: Collection[str], kind: str
) -> None:
    """This stands in for `choices`, which rejects an empty list before Python 3.12."""
    for name in names:
        if name not in known:
            parser.error(f"no {kind} is called '{name}'; choose from {', '.join(known)}")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]
