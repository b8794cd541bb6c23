"""The methods, by name. Each is one file that holds its settings and its update.

None imports torch until it steps, so that checking settings and data is quick.
"""

import pkgutil
from typing import Any

from metalearn.errors import UserError, suggestion
from metalearn.user_code import code_parts
lazy from metalearn.engine.method import Method

# Import paths rather than classes, so that other ranks can find a user's method too.
METHODS = {
    "supervised": "metalearn.methods.supervised:Supervised",
    "reptile": "metalearn.methods.reptile:Reptile",
    "protonet": "metalearn.methods.protonet:ProtoNet",
    "maml": "metalearn.methods.maml:Maml",
    "protomaml": "metalearn.methods.maml:ProtoMaml",
    "ridge": "metalearn.methods.ridge:Ridge",
    "distill": "metalearn.methods.distill:Distill",
}


def register_method(name: str, method: type[Method[Any]]) -> None:
    """Make `method: NAME` valid.

    To run on several ranks, the class must be in a module that they can import.
    """
    METHODS[name] = f"{method.__module__}:{method.__qualname__}"
    code_parts(method)  # read now, while its files are still what was imported


def method_class(name: str) -> type[Method[Any]]:
    if name not in METHODS:
        raise UserError(f"unknown method '{name}', {suggestion(name, METHODS)}")
    return pkgutil.resolve_name(METHODS[name])
