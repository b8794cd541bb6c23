"""Importing only those parts of transformers and scikit-learn that are used.

Left alone, any model's class brings in SciPy, Triton and torch's compiler, which takes seconds.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

lazy import torch

# For each package, the imports in its modules that wait until they are used, by how they start.
_LAZY_IMPORTS = {"transformers": "", "kernels": "huggingface_hub", "sklearn": "scipy"}
# Every model loads these. Their decorators matter only to the compiler, and would import it.
_MARKED_FOR_THE_COMPILER = {
    "transformers.modeling_utils",
    "transformers.generation.continuous_batching.cache",
    "transformers.integrations.deepgemm",
    "transformers.integrations.finegrained_fp8",
    "transformers.integrations.flex_attention",
    "transformers.integrations.sonicmoe",
}


def import_libraries_lazily() -> None:
    """For a process that never calls torch.compile, before it imports them."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _LAZY_IMPORTS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # Python treats an import of any module that is in this as a `lazy import` (PEP 810).
        vars(module)["__lazy_modules__"] = _StartingWith(_LAZY_IMPORTS[self.name.partition(".")[0]])
        spare = self.name in _MARKED_FOR_THE_COMPILER and "_dynamo" not in vars(torch)
        with _ignoring_compiler_decorators() if spare else nullcontext():
            super().exec_module(module)


class _StartingWith:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return name.startswith(self._prefix)


@contextmanager
def _ignoring_compiler_decorators() -> Iterator[None]:
    decorators = dict.fromkeys(("allow_in_graph", "assume_constant_result", "disable"), _unchanged)
    originals = {name: getattr(torch.compiler, name) for name in decorators}
    vars(torch.compiler).update(decorators)
    stand_in = vars(torch)["_dynamo"] = ModuleType("torch._dynamo")
    vars(stand_in).update(
        decorators, __getattr__=lambda name: getattr(import_module("torch._dynamo"), name)
    )
    try:
        yield
    finally:
        vars(torch.compiler).update(originals)
        del vars(torch)["_dynamo"]  # torch imports the real one when it is first asked for


def _unchanged(function: Callable[..., Any] | None = None, **_: Any) -> Callable[..., Any]:
    return function or _unchanged
