import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LAYERS = [
    {"errors", "files", "formats", "messages", "paths", "process", "records"}
    | {"credentials", "lazy_libraries", "out_of_memory", "user_code"},
    {"config"},
    {"data"},
    {"model"},
    {"tasks", "ridge"},
    {"engine"},
    {"methods"},
    {"training"},
    {"evaluation"},
    {"runs"},
    {"report"},
    {"tracking"},
    {"cluster"},
    {"fitting"},
    {"api"},
    {"cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def test_imports_point_one_way():
    upward = []
    for path in (ROOT / "metalearn").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
                used = {name[1] for name in names if name[0] == "metalearn" and name[1:]}
                upward += [
                    f"{path.name} imports {name}" for name in used if HEIGHT[name] > HEIGHT[own]
                ]
    assert not upward


def test_nothing_asks_about_files_in_a_way_that_hides_errors():
    lenient = {"exists", "lexists", "is_file", "isfile", "is_dir", "isdir", "glob", "rglob", "walk"}
    found = [
        f"{path.name}, line {node.lineno}"
        for path in (ROOT / "metalearn").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in lenient and path.name != "paths.py"
    ]
    assert not found, "use metalearn.paths"


def test_every_lazy_import_resolves():
    """A misspelt one would otherwise fail only when its line is reached."""
    for path in (ROOT / "metalearn").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if (
                isinstance(node, ast.ImportFrom)
                and node.is_lazy
                and not node.module.startswith("deepspeed")
            ):
                module = __import__(node.module, fromlist=[alias.name for alias in node.names])
                assert all(hasattr(module, alias.name) for alias in node.names), (path, node.lineno)


@pytest.mark.parametrize("category", ["DeprecationWarning", "FutureWarning", "UserWarning"])
def test_a_deprecated_call_of_ours_is_an_error_in_every_process(category):
    script = (
        f"import warnings; warnings.warn_explicit('it is deprecated', {category}, 'file', 1, "
        "'metalearn.engine')"
    )
    with pytest.raises(Warning, match="it is deprecated"):
        exec(script)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1
    theirs = script.replace("metalearn.engine", "deepspeed.comm")
    assert subprocess.run([sys.executable, "-c", theirs], capture_output=True).returncode == 0


def test_a_command_loads_a_model_without_importing_the_compiler(tiny):
    script = f"""
import sys
from metalearn.process import tune_process
tune_process()
import torch, transformers
model = transformers.AutoModel.from_pretrained({str(tiny())!r})
model(torch.ones(1, 3).long())
assert not {{"torch._dynamo", "triton", "scipy.optimize", "sklearn"}} & sys.modules.keys()
assert torch.compiler.disable.__module__ == "torch.compiler" and "_dynamo" not in vars(torch)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
