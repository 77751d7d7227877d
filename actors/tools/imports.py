"""Finds what `file.py:name` and `module:name` refer to.

A team's files are imported under their own names, so that a file which the team names and a
sibling also imports is one module. When two teams in a process use the same module name, the one
being loaded gets it in `sys.modules`, and the other keeps its references to its own modules.
"""

import importlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import digest, suggestion

_lock = threading.RLock()
_files: dict[Path, ModuleType] = {}
_displaced: dict[Path, dict[str, ModuleType]] = {}
"""For each team's folder, its modules whose names another team has taken in `sys.modules`."""


def resolve(ref: str, base: Path) -> object:
    source, _, name = ref.rpartition(":")
    if not source or not name:
        raise _bad(f"'{ref}' does not name Python code. Write file.py:name or module:name.")
    with _lock:
        found: object = _module(source, base.resolve())
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise _bad(f"{source} has no '{name}'. {suggestion(part, public)}")
        found = getattr(found, part)
    return found


def _module(source: str, base: Path) -> ModuleType:
    if not source.endswith(".py"):
        _activate_folder(base)
        return _importing(source, lambda: importlib.import_module(source))
    path = (base / source).resolve()
    if path not in _files:
        if not path.is_file():
            nearby = [str(Path(source).with_name(each.name)) for each in path.parent.glob("*.py")]
            raise _bad(f"There is no file '{source}' in {base}. {suggestion(source, nearby)}")
        _activate_folder(base)
        _files[path] = _importing(source, lambda: _import_file(path))
    return _files[path]


def _importing(source: str, load: Callable[[], ModuleType]) -> ModuleType:
    try:
        return load()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).parent in _displaced]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        advice = (
            "Install it or correct its name." if isinstance(error, ImportError) else "Fix that."
        )
        raise _bad(
            f"Importing {source} failed with {type(error).__name__}: {error}{where}. {advice}"
        ) from error


def _import_file(path: Path) -> ModuleType:
    if _is_at(sys.modules.get("__main__"), path):
        return sys.modules["__main__"]
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    _activate_folder(path.parent)
    _activate_folder(root)
    parts = path.relative_to(root).with_suffix("").parts
    if "." not in "".join(parts) and _folder_of(parts[0]) == root:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # The file's name is already a module's (email.py), or is not a valid module name.
    spec = importlib.util.spec_from_file_location(f"_team_{digest(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_at(module: ModuleType | None, path: Path) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve() == path


def _folder_of(name: str) -> Path | None:
    """The folder from which `import name` takes, or has taken, a top-level module."""
    loaded = sys.modules.get(name)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(name)
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).parent.resolve() if place and Path(place).is_absolute() else None


def _activate_folder(folder: Path) -> None:
    """Put the folder on `sys.path`, after installed packages and before other teams' folders."""
    if folder not in _displaced and str(folder) in sys.path:
        return  # The host program put this folder on the path, so its modules are left alone.
    restored = _displaced.setdefault(folder, {})
    for name in {entry.stem for entry in folder.iterdir()} & sys.modules.keys():
        owner = _folder_of(name)
        if owner in _displaced and owner != folder:
            family = [each for each in list(sys.modules) if each.partition(".")[0] == name]
            _displaced[owner].update({each: sys.modules.pop(each) for each in family})
    sys.modules.update(restored)
    restored.clear()
    team_folders = [str(each) for each in _displaced if each != folder]
    installed = [entry for entry in sys.path if entry not in {str(folder), *team_folders}]
    sys.path[:] = [*installed, str(folder), *reversed(team_folders)]
    importlib.invalidate_caches()


def _bad(message: str) -> CallboardError:
    return CallboardError("bad_reference", message)
