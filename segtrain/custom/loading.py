"""Imports the user's own code, and reports its failures by the user's own line.

The code of a user's own network: when it may run, and where it is found again.
"""

import ast
import importlib
import importlib.util
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from segtrain.device import is_out_of_memory
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event
from segtrain.hashing import checksum
from segtrain.outputs import staged
from segtrain.plan import Factory

_OURS = (Path(__file__).parents[1], Path(torch.__file__).parent)
_LIBRARIES = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib"))

IMPORTS = "code"  # the folder, in a run, for the modules that its network imports


def load_factory(factory: Factory) -> Callable[..., Any]:
    """Import it. This runs the user's code, so the caller must know that it is trusted."""
    home, _, name = factory.reference.rpartition(":")
    if factory.file and not factory.file.is_file():
        raise InputError(f"{factory.reference} cannot be imported: there is no file {home}.")
    # As `python file.py` and `python -m module` would, but never ahead of an installed package.
    if (folder := str(factory.file.parent if factory.file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    remedy = "Mend it." if factory.file else "Install or mend it, or name its file: net.py:build."
    with reporting_custom_errors(f"{factory.reference} cannot be imported", remedy):
        if factory.file:
            module = _import_file(factory.file, file_checksum(factory))
        else:
            module = importlib.import_module(home)
    with reporting_custom_errors(
        f"{factory.reference} cannot be imported", "Name a function or a class in it."
    ):
        found: Callable[..., Any] = attrgetter(name)(module)
    if isinstance(found, torch.nn.Module) or not callable(found):
        raise InputError(
            f"{factory.reference} is an object of the type {type(found).__name__}. Name a "
            "function or a class that makes one."
        )
    return found


def file_checksum(factory: Factory) -> str:
    """Of the file's lines, however they end. Empty for a module, or a file that is not there."""
    if factory.file is None or not factory.file.is_file():
        return ""
    return f"{checksum([b' '.join(factory.file.read_bytes().splitlines())]):08x}"


def local_modules(factory: Factory) -> dict[Path, Path]:
    """The files that a loaded factory imports and that no library holds, by their import paths."""
    home = factory.reference.rpartition(":")[0]
    waiting = _imported_names(factory.file, "") if factory.file else [home]
    found: dict[Path, Path] = {}
    while waiting:
        name = waiting.pop()
        package = name.rpartition(".")[0]
        if package:
            waiting.append(package)
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.suffix != ".py" or name == "__main__" or _is_installed(file):
            continue
        place = Path(*name.split("."))
        place = place / file.name if file.stem == "__init__" else place.with_suffix(".py")
        if place not in found:
            found[place] = file
            waiting += _imported_names(file, ".".join(place.parent.parts))
    return found


def _is_installed(file: Path) -> bool:
    in_library = {"site-packages", "dist-packages"}.intersection(file.parts)
    return bool(in_library) or any(map(file.is_relative_to, _OURS + _LIBRARIES))


def _imported_names(file: Path, package: str) -> list[str]:
    """What may be modules that a file imports, by a statement or through `import_module`."""
    names: list[str] = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [str(own.value) for own in node.args if isinstance(own, ast.Constant)]
    return names


@cache
def _import_file(path: Path, version: str) -> ModuleType:
    """Its checksum is in the module's name, so a file that has been edited is imported anew."""
    spec = importlib.util.spec_from_file_location(f"_segtrain_{version}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Cached bytecode can be stale.
    return module


@contextmanager
def reporting_custom_errors(what: str, remedy: str) -> Iterator[None]:
    """Inside, any failure is the user's code's, and is refused with its line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):  # Training has fallbacks for that.
            raise
        cause = traceback.format_exception_only(error)[-1].strip()
        raise InputError(
            "\n".join([f"{what}:", *_own_line(error), f"  {cause}", remedy])
        ) from error


def _own_line(error: BaseException) -> list[str]:
    """The innermost frame of the user's own files, or else of the library that they named."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SyntaxError):
        frames.append(
            traceback.FrameSummary(str(error.filename), error.lineno, "", line=error.text)
        )

    def outside(folders: tuple[Path, ...]) -> list[traceback.FrameSummary]:
        files = (frame for frame in frames if not frame.filename.startswith("<"))
        return [f for f in files if not any(map(Path(f.filename).is_relative_to, folders))]

    installed = [f for f in outside(_OURS) if Path(f.filename).is_relative_to(_LIBRARIES[0])]
    for frame in (outside(_OURS + _LIBRARIES) or installed)[-1:]:
        return [f"  {frame.filename}, line {frame.lineno}", f"    {(frame.line or '').strip()}"]
    return []


def untrusted(factory: Factory, origin: Path) -> InputError:
    return InputError(
        f"{origin} holds a network that is built by importing {factory.reference}, which runs "
        "its code. Nothing has been imported. If you trust whoever made the file, add "
        "--trust-code, or trust_code=True in Python."
    )


def keep_code(factory: Factory, folder: Path) -> None:
    """Copy the network's files into its run, which then outlives edits and can be moved."""
    files = {folder / IMPORTS / place: file for place, file in local_modules(factory).items()}
    if factory.file:
        files[folder / _file_name(factory)] = factory.file
    for copy, file in files.items():
        with staged(copy) as partial:
            shutil.copyfile(file, partial)


def to_be_imported(factory: Factory, model_file: Path) -> Factory:
    """What `trusted_code` would give, or as it was stored if its file is nowhere."""
    try:
        return _find_code(factory, model_file, ignore_event)
    except InputError:
        return factory


def trusted_code(factory: Factory, model_file: Path, on_event: OnEvent) -> Factory:
    """The factory to import. It finds the run's copies of its imports, or else the originals."""
    found = _find_code(factory, model_file, on_event)
    folders = [model_file.resolve().with_name(IMPORTS)]
    folders += [own.file.parent for own in (found, factory) if own.file]
    for folder in folders:
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.append(str(folder))
    return found


def _find_code(factory: Factory, model_file: Path, on_event: OnEvent) -> Factory:
    """The file as it was in training: where it was then, or beside the model file."""
    if factory.file is None:
        return factory
    copy = model_file.resolve().with_name(_file_name(factory))
    beside = factory.replace(reference=f"{copy}:{factory.reference.rpartition(':')[2]}")
    checksums = {own.reference: file_checksum(own) for own in (factory, beside)}
    if checksums[factory.reference] == factory.checksum:
        return factory
    if checksums[beside.reference] == factory.checksum:
        on_event(Note(f"Building the network from {copy}, the file as it was in training."))
        return beside
    for own in (beside, factory):
        if checksums[own.reference]:
            found = f"{own.file} has changed since {model_file} was trained"
            on_event(WarningEvent(f"{found}. It is refused if it computes other scores."))
            return own
    raise InputError(
        f"{model_file} needs {factory.file}, which is not there. Put {copy.name} beside the "
        "model file. Its run's folder has a copy."
    )


def _file_name(factory: Factory) -> str:
    return factory.name.rpartition(":")[0]
