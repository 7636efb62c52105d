"""List the passes of a target, or those of one of its levels in order."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from nnopt.cli.choices import add_plugins, add_precision, chosen_level, note, tell
from nnopt.machine import HIGHEST
from nnopt.options import choose_target


def grammar(parser: ArgumentParser) -> None:
    parser.add_argument("-O", dest="level", type=int, metavar="N", help="level 0 to 3")
    parser.add_argument("--target", default="cpu", help="whose passes to list (default: cpu)")
    add_precision(parser)
    add_plugins(parser)


def main(arguments: Namespace) -> None:
    from nnopt.passes.pipelines import lowering_passes
    from nnopt.passes.registry import find_pass, known_passes, level_passes, summary

    target = choose_target(arguments.target, None, arguments.precision or HIGHEST)
    if arguments.level is None:
        own = {step.name for step in lowering_passes(target)}
        kinds = [
            kind
            for kind in known_passes().values()
            if kind.name in own or not getattr(kind, "converts", False)
        ]
    else:
        kinds = [*map(find_pass, level_passes(target, chosen_level(arguments)))]
    width = max((len(kind.name) for kind in kinds), default=0)
    for kind in kinds:
        tell(f"{kind.name:<{width}}  {summary(kind)}", sys.stdout)
    if not kinds:
        note("this level runs no passes: each op becomes one plain kernel")
