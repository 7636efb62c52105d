"""The report as one HTML file that needs nothing else.

The file holds the report as JSON, and a script that draws it. Names from the model reach the
document only as text nodes, and the page's policy lets no other script run and nothing be fetched.
"""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from nnopt.abi import Manifest
from nnopt.dialects.index import DEFAULT_SIZE_HINT
from nnopt.reports.description import Plain, describe
from nnopt.reports.sizes import Sizes
from nnopt.support.files import write_whole

_SCRIPTS = ("elements.js", "graph.js", "folding.js", "charts.js", "details.js", "main.js")
_INERT = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


@dataclass(frozen=True)
class Roofline:
    operations_per_second: float
    bytes_per_second: float


def write_page(
    path: Path,
    title: str,
    manifest: Manifest,
    profile: Plain | None = None,
    roofline: Roofline | None = None,
) -> None:
    sizes = profile["sizes"] if profile else {}
    data = {
        "title": title,
        "model": describe(manifest, Sizes(sizes, guess=True)),
        "sizes": {name: sizes.get(name, DEFAULT_SIZE_HINT) for name in manifest.symbols},
        "profile": profile,
        "roofs": roofline and asdict(roofline),
    }
    script = "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    text = Template(_part("page.html")).substitute(
        style=_part("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).translate(_INERT),
    )
    write_whole({path: lambda draft: draft.write_bytes(text.encode())})


def _part(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
