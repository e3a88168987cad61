"""Decides whether custom code may run, imports it, and keeps a copy of it in the run.

Importing runs code, so a reference is imported only if the user has vouched for it:

- One that the user's config names is trusted.
- One in a model file or a checkpoint needs `--trust-code`. See `require_trust`.
- One in a stored plan is never imported. Training imports the config's reference instead, which
  must have the same name. See `factory_from_config`.
"""

import ast
import importlib
import importlib.util
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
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

IMPORTS_FOLDER = "code"  # inside a run: copies of the local modules that its network imports

_SEGTRAIN_AND_TORCH = (Path(__file__).parents[1], Path(torch.__file__).parent)
_SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
_LIBRARIES = (*_SEGTRAIN_AND_TORCH, _SITE_PACKAGES, Path(sysconfig.get_path("stdlib")))


def require_trust(factory: Factory | None, model_file: Path, trust_code: bool) -> None:
    """Refuse a model file that has a custom network, unless the user trusts its code."""
    if factory and not trust_code:
        raise _untrusted_error(to_be_imported(factory, model_file), model_file)


def factory_from_config(stored: Factory, reference: str, origin: Path) -> Factory:
    """Return the stored factory with the config's `reference`, which must have the same name."""
    factory = stored.replace(reference=reference)
    if factory.name != stored.name:
        raise _untrusted_error(stored, origin)
    return with_checksum(factory)


def _untrusted_error(factory: Factory, origin: Path) -> InputError:
    return InputError(
        f"{origin} holds a network that is built by importing {factory.reference}, which runs "
        "its code. Nothing has been imported. If you trust whoever made the file, add "
        "--trust-code, or trust_code=True in Python."
    )


def load_factory(factory: Factory) -> Callable[..., Any]:
    """Import and return the function or class. This runs custom code, which must be trusted."""
    source, _, name = factory.reference.rpartition(":")
    failure = f"{factory.reference} cannot be imported"
    if factory.file and not factory.file.is_file():
        raise InputError(f"{failure}: there is no file {source}.")
    _add_to_path(factory.file.parent if factory.file else Path.cwd())
    remedy = "Fix it." if factory.file else "Install or fix it, or name its file: net.py:build."
    with reporting_custom_errors(failure, remedy):
        if factory.file:
            module = _import_file(factory.file, _file_checksum(factory))
        else:
            module = importlib.import_module(source)
    with reporting_custom_errors(failure, "Name a function or a class in it."):
        make: Callable[..., Any] = attrgetter(name)(module)
    if isinstance(make, torch.nn.Module) or not callable(make):
        raise InputError(
            f"{factory.reference} is an object of the type {type(make).__name__}. Name a "
            "function or a class that makes one."
        )
    return make


@cache
def _import_file(path: Path, version: str) -> ModuleType:
    """Import a file. `version` is its checksum, so an edited file is imported again."""
    spec = importlib.util.spec_from_file_location(f"_segtrain_{version}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Cached bytecode can be stale.
    return module


def _add_to_path(folder: Path) -> None:
    # Appended, so that a local file never shadows an installed package.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def with_checksum(factory: Factory) -> Factory:
    """Return the factory with the checksum that its file has now."""
    return factory.replace(checksum=_file_checksum(factory))


def _file_checksum(factory: Factory) -> str:
    """Return a checksum that ignores line endings, or "" for a module or a missing file."""
    if factory.file is None or not factory.file.is_file():
        return ""
    return f"{checksum([b' '.join(factory.file.read_bytes().splitlines())]):08x}"


def copy_code_to_run(factory: Factory, folder: Path) -> None:
    """Copy the network's source files into its run, so that the run survives edits and moves."""
    imports = folder / IMPORTS_FOLDER
    files = {imports / relative: file for relative, file in _local_modules(factory).items()}
    if factory.file:
        files[folder / _file_name(factory)] = factory.file
    for copy, file in files.items():
        with staged(copy) as partial:
            shutil.copyfile(file, partial)


def to_be_imported(factory: Factory, model_file: Path) -> Factory:
    """Return the factory that would be imported, or the stored one if its file is missing."""
    try:
        return _find_code(factory, model_file, ignore_event)
    except InputError:
        return factory


def prepare_import(factory: Factory, model_file: Path, on_event: OnEvent) -> Factory:
    """Locate a trusted factory's file, and put the modules that it imports on `sys.path`.

    The run's copies of those modules come before the originals.
    """
    located = _find_code(factory, model_file, on_event)
    folders = [model_file.resolve().with_name(IMPORTS_FOLDER)]
    folders += [file.parent for file in (located.file, factory.file) if file]
    for folder in filter(Path.is_dir, folders):
        _add_to_path(folder)
    return located


def _find_code(factory: Factory, model_file: Path, on_event: OnEvent) -> Factory:
    """Find the file at its original path or beside the model file, preferring an unchanged one."""
    if factory.file is None:
        return factory
    copy = model_file.resolve().with_name(_file_name(factory))
    beside = factory.replace(reference=f"{copy}:{factory.reference.rpartition(':')[2]}")
    if _file_checksum(factory) == factory.checksum:
        return factory
    if _file_checksum(beside) == factory.checksum:
        on_event(Note(f"Building the network from {copy}, the file as it was in training."))
        return beside
    for candidate in (beside, factory):
        if _file_checksum(candidate):
            change = f"{candidate.file} has changed since {model_file} was trained"
            on_event(WarningEvent(f"{change}. It will be refused if its outputs have changed."))
            return candidate
    raise InputError(
        f"{model_file} needs {factory.file}, which is not there. Put {copy.name} beside the "
        "model file. Its run's folder has a copy."
    )


def _file_name(factory: Factory) -> str:
    return factory.name.rpartition(":")[0]


def _local_modules(factory: Factory) -> dict[Path, Path]:
    """Map the import path of each local module that a loaded factory imports to its file."""
    module = factory.reference.rpartition(":")[0]
    pending = _imported_names(factory.file, "") if factory.file else [module]
    modules: dict[Path, Path] = {}
    while pending:
        name = pending.pop()
        package = name.rpartition(".")[0]
        if package:
            pending.append(package)
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.suffix != ".py" or name == "__main__" or _is_installed(file):
            continue
        relative = Path(*name.split("."))
        relative = relative / file.name if file.stem == "__init__" else relative.with_suffix(".py")
        if relative not in modules:
            modules[relative] = file
            pending += _imported_names(file, ".".join(relative.parent.parts))
    return modules


def _is_installed(file: Path) -> bool:
    in_library = {"site-packages", "dist-packages"}.intersection(file.parts)
    return bool(in_library) or _is_inside(file, _LIBRARIES)


def _imported_names(file: Path, package: str) -> list[str]:
    """List the names that a file imports, by statement or `import_module`. Not all are modules."""
    names: list[str] = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [
                str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)
            ]
    return names


@contextmanager
def reporting_custom_errors(what: str, remedy: str) -> Iterator[None]:
    """Turn an exception in custom code into an `InputError` that shows the line that failed."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):  # Training retries in less memory.
            raise
        cause = traceback.format_exception_only(error)[-1].strip()
        lines = [f"{what}:", *_failing_line(error), f"  {cause}", remedy]
        raise InputError("\n".join(lines)) from error


def _failing_line(error: BaseException) -> list[str]:
    """Format the innermost frame in the user's files, or else in the library that they named."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError):
        frames.append(
            traceback.FrameSummary(str(error.filename), error.lineno, "", line=error.text)
        )
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    candidates = [frame for frame in frames if not _is_inside(frame.filename, _LIBRARIES)] or [
        frame
        for frame in frames
        if _is_inside(frame.filename, [_SITE_PACKAGES])
        and not _is_inside(frame.filename, _SEGTRAIN_AND_TORCH)
    ]
    if not candidates:
        return []
    frame = candidates[-1]
    return [f"  {frame.filename}, line {frame.lineno}", f"    {(frame.line or '').strip()}"]


def _is_inside(file: str | Path, folders: Iterable[Path]) -> bool:
    return any(map(Path(file).is_relative_to, folders))
