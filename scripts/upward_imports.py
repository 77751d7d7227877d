"""Fails if a lower package imports from app/. Run by scripts/lint.

app/ installs as `callboard`, the parent of the other four, and import-linter's contracts
cannot set a package against its own children.
"""

import sys

import grimp

LOWER_PACKAGES = {"actors", "bus", "contracts", "observability"}


def is_lower(module: str) -> bool:
    return module.removeprefix("callboard.").partition(".")[0] in LOWER_PACKAGES


graph = grimp.build_graph("callboard", cache_dir=None)
faults = [
    f"{importer} imports {imported}, which is in app/. Imports point away from app/."
    for importer in sorted(filter(is_lower, graph.modules))
    for imported in sorted(graph.find_modules_directly_imported_by(importer))
    if not is_lower(imported)
]
sys.exit("\n".join(faults) or None)
