"""The record of an artifact's source, of the nnopt that built it, and of the user's options."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnopt.errors import InputError
from nnopt.options import Fixed


@dataclass(frozen=True)
class Provenance:
    """It holds no time and no folder, so that the same build gives the same file."""

    nnopt: str | None
    passes: int | str
    fixed: Fixed
    memory: str | None
    source: str | None = None
    """The name of the model's own file, if it had one."""
    sha256: str | None = None
    """This is that file's checksum, as `sha256sum` prints it."""

    def following(self, earlier: Provenance) -> Provenance:
        """Merge in the `earlier` provenance of the artifact that this model is rebuilt from."""
        was, now = earlier.fixed, self.fixed
        fixed = Fixed(
            {**was.shapes, **now.shapes},
            {**was.dims, **now.dims},
            now.outputs or was.outputs,
            was.signature,
            now.state or was.state,
            {**(was.typical or {}), **(now.typical or {})} or None,
            was.rounding or now.rounding,
        )
        return replace(self, fixed=fixed, source=earlier.source, sha256=earlier.sha256)

    def still_to_fix(self, wanted: Fixed) -> Fixed:
        """The options that built an artifact may be given again to the commands that use it."""
        built = self.fixed
        for name in wanted.dims.keys() & built.dims.keys():
            if wanted.dims[name] != built.dims[name]:
                raise InputError(
                    f"the model was built with {name}={built.dims[name]}; for {wanted.dims[name]}, "
                    f"build it again from {self.source or 'its source'}"
                )
        hints, used = (wanted.typical or {}).items(), (built.typical or {}).items()
        return Fixed(
            {name: x for name, x in wanted.shapes.items() if built.shapes.get(name) != x},
            {name: x for name, x in wanted.dims.items() if name not in built.dims},
            None if wanted.outputs == built.outputs else wanted.outputs,
            None if wanted.signature == built.signature else wanted.signature,
            None if wanted.state == built.state else wanted.state,
            {name: x for name, x in hints if name not in built.dims and (name, x) not in used}
            or None,
            None if wanted.rounding == built.rounding else wanted.rounding,
        )
