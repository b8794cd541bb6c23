import ast

from tests.helpers import ROOT

LAYERS = [
    {"errors", "files", "locks", "messages", "process"},
    {"config"},
    {"data"},
    {"model"},
    {"tasks"},
    {"engine"},
    {"methods"},
    {"experiments"},
    {"report"},
    {"cluster"},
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
                upward += [f"{path.name} imports {name}" for name in used if HEIGHT[name] > HEIGHT[own]]
    assert not upward
