"""Knowing a registered method or task kind by its code, so that an edit gives new results."""

import ast
import functools
import importlib.metadata
import importlib.util
import inspect
import symtable
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from metalearn.files import digest
from metalearn.paths import is_file
from metalearn.records import Record

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


class CodePart(Record):
    """Some of a Python file, without its comments and layout."""

    path: Path | None
    """None for a class that was typed into a notebook or a prompt."""
    names: tuple[str, ...] = ()
    """The definitions that count, with all that they use in that file. If none, the whole file."""
    digest: str


@functools.cache
def code_parts(cls: type) -> tuple[CodePart, ...]:
    """The user's code that a class runs: its own, its bases', and the modules that those import.

    A built-in class has none. The files are read once, so call this as soon as it is imported.
    """
    parts: dict[str, CodePart] = {}
    to_read: list[tuple[ModuleType, tuple[str, ...]]] = []
    if cls.__module__.startswith("metalearn."):
        return ()
    home = importlib.import_module(cls.__module__)
    for base in cls.__mro__:
        if _is_users(base.__module__.partition(".")[0], home):
            if _file_of(module := importlib.import_module(base.__module__)):
                to_read.append((module, (base.__qualname__.partition(".")[0],)))
            else:
                parts[base.__name__] = CodePart(path=None, digest=digest(_compiled(base)))
    while to_read:
        module, names = to_read.pop(0)
        if (path := _file_of(module)) and (key := f"{path} {names}") not in parts:
            statements = _statements(path, names)
            parts[key] = CodePart(path=path, names=names, digest=_digest_of(statements))
            to_read += [(imported, ()) for imported in _imported(statements, module)]
    return tuple(parts.values())


def code_digest(cls: type) -> str | None:
    """One hash of a class's `code_parts`, or None for a built-in class. It holds no path."""
    parts = code_parts(cls)
    return digest([part.digest for part in parts])[:16] if parts else None


def digest_on_disk(path: Path, names: Collection[str]) -> str:
    """What the digest of a `CodePart` would be now."""
    return _digest_of(_statements(path, names))


def _is_users(package: str, user: ModuleType) -> bool:
    """Whether a top-level package is that of the module `user`, or else is no installed library."""
    if package == "metalearn" or package in sys.stdlib_module_names:
        return False
    if package in ("__main__", user.__name__.partition(".")[0]):
        return True
    if any(importlib.metadata.distributions(name=package)):  # even if installed from a checkout
        return False
    spec = importlib.util.find_spec(package)
    places = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
    return any(places) and not any("-packages/" in place for place in places)


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if file and file.endswith(".py") and is_file(Path(file)) else None


def _digest_of(statements: list[ast.stmt]) -> str:
    return digest(list(map(ast.unparse, statements)))


def _statements(path: Path, names: Collection[str]) -> list[ast.stmt]:
    """The top-level statements that these names depend on.

    A script often defines a method and then runs it, and new settings there must rename nothing.
    """
    body = ast.parse(path.read_bytes()).body
    if not names:
        return body
    wanted, chosen = {*names, "*"}, set[ast.stmt]()
    imported = {name for one in body if isinstance(one, _IMPORTS) for name in _names_set(one)}
    # A call like `metalearn.run(...)` is no part of what `metalearn` means.
    sets = {one: set(_names_set(one)) | (set(_names_called(one)) - imported) for one in body}
    while found := [one for one in body if one not in chosen and sets[one] & wanted]:
        chosen.update(found)
        wanted.update(_globals_used(symtable.symtable(ast.unparse(ast.Module(found)), "", "exec")))
    return [one for one in body if one in chosen]


def _globals_used(scope: symtable.SymbolTable) -> Iterator[str]:
    in_class = scope.get_type() == symtable.SymbolTableType.CLASS  # as in `rate = rate`
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or in_class):
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _globals_used(inner)


def _imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    if isinstance(node, _IMPORTS):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _imports(child)


def _names_set(node: ast.AST) -> Iterator[str]:
    """The top-level names that a statement defines, imports, or assigns to a part of."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, _IMPORTS):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield ast.unparse(node).partition(".")[0].partition("[")[0]
    if not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)


def _names_called(statement: ast.stmt) -> Iterator[str]:
    """The name that a statement like `TABLE.update(...)` may change."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))):
            yield name


def _imported(statements: list[ast.stmt], module: ModuleType) -> Iterator[ModuleType]:
    """The user's modules that these statements import. One that a function imports is loaded."""
    for node in _imports(ast.Module(statements)):
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            names = [origin, *(f"{origin.removesuffix('.')}.{name}" for name in names)]
        for name in names:
            with suppress(ImportError):  # it is a name in a module, or is optional
                full_name = importlib.util.resolve_name(name, module.__package__)
                if _is_users(full_name.partition(".")[0], module):
                    yield importlib.import_module(full_name)


def _compiled(value: Any) -> Any:
    """Describe a class that has no file, by its functions' bytecode and its plain values."""
    if isinstance(value, type):
        members = vars(value).items() if value.__module__ == "__main__" else ()
        return {name: _compiled(one) for name, one in members if name != "__firstlineno__"}
    if inspect.isfunction(value := getattr(value, "__func__", value)):
        return [_compiled(value.__code__), _compiled(value.__defaults__)]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _compiled(value.co_consts)]
    if isinstance(value, tuple | list):
        return list(map(_compiled, value))
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
