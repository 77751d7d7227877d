"""The command line: commands, flags and their defaults."""

from collections.abc import Callable, Iterator

from callboard._cli import entry
from support.surface.items import Item, given_item
from support.surface.python import python_default, within


def command_line() -> Iterator[Item]:
    root = entry._app([])
    yield from (Item(f"cli {name}") for name in root if name.startswith("-"))
    for words, app in _apps(root):
        yield Item(path := " ".join(["cli", *words]))
        if _is_ours(app):
            arguments = app.assemble_argument_collection(default_parameter=root.default_parameter)
            for argument in (each for each in arguments if not each.children):
                yield from _argument(argument, path)


def command_functions() -> dict[str, Callable]:
    """By the words that run each, such as `keys add`."""
    apps = _apps(entry._app([]))
    return {" ".join(words): app.default_command for words, app in apps if _is_ours(app)}


def _apps(app, words=()):
    yield words, app
    for name in (name for name in app if not name.startswith("-")):
        yield from _apps(app[name], (*words, name))


def _is_ours(app) -> bool:
    return bool(app.default_command) and not app.default_command.__module__.startswith("cyclopts")


def _argument(argument, command: str) -> Iterator[Item]:
    names = [(name, ()) for name in argument.names if name.startswith("-")]
    if argument.index is not None:
        names.append((argument.field_info.name.upper(), (f"position {argument.index + 1}",)))
    default = () if argument.required else (python_default(argument.field_info.default),)
    for name, position in names:
        yield given_item(f"{command} {name}", command, argument.required, *position, *default)
        yield from within(f"{command} {name}", argument.hint)
