"""The options that the benchmarks share."""

import argparse
import os


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=_counts,
        default="1,2" if (os.cpu_count() or 1) > 1 else "1",
        metavar="N,N",
        help="thread counts (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds",
        type=_count,
        default=21,
        metavar="N",
        help="paired rounds (default: %(default)s)",
    )


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]
