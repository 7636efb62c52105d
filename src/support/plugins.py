"""Code from outside nnopt that adds passes, ops and more: loading it, and what it has registered.

A plugin holds for the whole process, as an import does. The compile cache must know of it, so
what is registered by code that was not loaded here turns the cache off.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from nnopt.errors import Error, UsageError
from nnopt.support.api_calls import api_call

ENTRY_POINTS = "nnopt.plugins"


@dataclass(frozen=True)
class Insertion:
    """A pass's place in the lists of some levels."""

    name: str
    neighbour: str
    after: bool
    levels: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Load:
    """One run of a plugin's file or entry point."""

    source: str


@dataclass
class Registry:
    modules: list[ModuleType] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    passes: dict[str, type[Any]] = field(default_factory=dict)
    insertions: dict[str, Insertion] = field(default_factory=dict)
    ops: dict[str, type[Any]] = field(default_factory=dict)
    primitives: dict[str, Callable[..., None]] = field(default_factory=dict)
    targets: dict[str, Any] = field(default_factory=dict)
    loading: list[_Load] = field(default_factory=list)
    owners: dict[tuple[str, str], _Load] = field(default_factory=dict)
    untracked: bool = False
    has_installed: bool = False

    def changing(self) -> Registry:
        """Note that something is being registered, and whether a plugin is loading meanwhile."""
        self.untracked |= not self.loading
        return self

    def define(self, kind: str, name: str) -> Registry:
        """Claim a name. A script, or a plugin that is edited and loaded again, may redefine one."""
        if self.loading:
            load, owner = self.loading[-1], self.owners.get((kind, name))
            if owner is load:
                raise UsageError(f"the {kind} '{name}' is defined twice")
            if owner is not None and owner.source != load.source:
                raise UsageError(f"the {kind} '{name}' is defined by {owner.source} already")
            self.owners[kind, name] = load
        return self.changing()


_registry = Registry()


def registry() -> Registry:
    """Return the registry, after loading the plugins of installed packages."""
    if not _registry.has_installed:
        _registry.has_installed = True
        try:
            _load_installed()
        except BaseException:
            _registry.has_installed = False
            raise
    return _registry


def fingerprint() -> tuple[str, ...] | None:
    """Return the plugins' part of a cache key, or None if no key can describe them."""
    return None if registry().untracked else tuple(_registry.digests)


def loaded_files() -> list[str]:
    """The source files of the plugins that have been loaded."""
    return sorted(_registry.files)


@api_call()
def load_plugin(path: str | os.PathLike[str]) -> ModuleType:
    """Run a Python file, and register the passes and ops that it defines for this process."""
    file = Path(path).absolute()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the plugin {path}: {error.strerror}") from error
    digest = hashlib.sha256(source).hexdigest()
    name = f"nnopt_plugin_{digest[:16]}"
    for module in registry().modules:
        if (module.__name__, module.__file__) == (name, str(file)):
            return module

    def run() -> ModuleType:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        sys.path.append(str(file.parent))  # It may import the files beside it.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        return module

    return _load(str(path), str(file.resolve()), run, digest)


def _load_installed() -> None:
    if any(f"[{ENTRY_POINTS}]".encode() in text for text in _entry_point_files()):
        from importlib import metadata  # It would take a fifth of the time of a cached start.

        for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda x: x.name):

            def run(entry: metadata.EntryPoint = entry) -> ModuleType:
                entry.load()
                return sys.modules[entry.module]

            identity = f"{entry.value} {entry.dist and entry.dist.version}"
            _load(entry.value, entry.value, run, identity)


def _entry_point_files() -> Iterator[bytes]:
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            for name in os.listdir(folder or "."):
                if name.endswith((".dist-info", ".egg-info")):
                    with contextlib.suppress(OSError):
                        yield Path(folder, name, "entry_points.txt").read_bytes()


def _load(label: str, source: str, run: Callable[[], ModuleType], identity: str) -> ModuleType:
    known = set(sys.modules)
    _watch_opened_files()
    _registry.loading.append(_Load(source))
    try:
        module = run()
    except Exception as error:
        _registry.untracked = True  # Part of it may have been registered.
        raise UsageError(f"the plugin {label} failed to load: {explain(error)}") from error
    finally:
        _registry.loading.pop()
    imported = [x for name, x in list(sys.modules.items()) if name not in known]
    digest = hashlib.sha256(identity.encode())
    for file in sorted(_own_files(module, imported)):
        _registry.files.add(file)
        with contextlib.suppress(OSError):
            digest.update(hashlib.sha256(Path(file).read_bytes()).digest())
    _registry.modules.append(module)
    _registry.digests.append(digest.hexdigest())
    return module


def _own_files(plugin: ModuleType, imported: list[ModuleType]) -> set[str]:
    """Return the files of the plugin's package and of what it uses, except installed libraries."""
    package = plugin.__name__.partition(".")[0]
    files: set[str] = set()
    pending = [plugin, *imported]
    while pending:
        module = pending.pop()
        members = getattr(module, "__dict__", {})
        file, top = members.get("__file__"), str(members.get("__name__")).partition(".")[0]
        if not isinstance(file, str) or file in files or top == "nnopt":
            continue
        if top == package or not _is_installed(file):
            files.add(file)
            for value in list(members.values()):
                home = getattr(value, "__module__", None) if callable(value) else None
                used = sys.modules.get(home) if isinstance(home, str) else value
                if isinstance(used, ModuleType):
                    pending.append(used)
    return files


def _is_installed(file: str) -> bool:
    return file.startswith(_library_folders()) or "site-packages" in file


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib"))


@cache
def _watch_opened_files() -> None:
    """A plugin that reads a data file, or imports a module late, turns the cache off."""
    ours = (str(Path(__file__).parents[1]), *_library_folders())

    def watch(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int) or args[2] & os.O_WRONLY:
            return
        path = os.fsdecode(args[0])
        if not (path.startswith(ours) or _is_installed(path)):
            _registry.untracked |= _is_read_by_plugin(path)

    sys.addaudithook(watch)


def _is_read_by_plugin(path: str) -> bool:
    """Looks up the stack, past libraries such as NumPy, for the code that asked for the file."""
    is_late_import = path.endswith((".py", ".pyc")) and not _registry.loading
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] == "nnopt":
            return False
        if file.startswith("<frozen importlib") and not is_late_import:
            return False
        is_library = _is_installed(file) or file.startswith("<")
        if file in _registry.files or (_registry.loading and not is_library):
            return True
    return False


def place_of(function: Callable[..., object]) -> str:
    code = function.__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def explain(error: Exception) -> str:
    """Describe an error in outside code, with the last line of that code that ran."""
    ours = (str(Path(__file__).parents[1]), "<")
    frames = traceback.extract_tb(error.__traceback__)
    outside = [x for x in frames if not x.filename.startswith(ours) and "xdsl" not in x.filename]
    # A library that the plugin calls, such as NumPy, is not at fault.
    own = [x for x in outside if x.filename in _registry.files or not _is_installed(x.filename)]
    last = (own or outside)[-1] if outside else None
    place = f" ({Path(last.filename).name}:{last.lineno})" if last else ""
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return f"{kind}{(str(error).splitlines() or [''])[0]}{place}"
