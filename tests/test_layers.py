"""Imports point one way: each folder or module uses only those in the layers beneath it."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxmcmc"

# From the bottom up. Those that share a layer know nothing of each other.
LAYERS = [
    "names version",
    "core",
    "constraints diagnostics dist hamiltonian lanes",
    "adaptation analysis plots problems summary targets",
    "kernels result",
    "importance planning storage",
    "drivers modes",
    "ecosystem tempering testing",
    "__init__",
]
UPWARD = {
    ("core/target.py", "constraints"),  # which needs only core's Struct
    # Conveniences, which import when they are called.
    ("core/kernel.py", "drivers"),
    ("result.py", "storage"),
    ("result.py", "ecosystem"),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "jaxmcmc")


def test_imports_point_down():
    level = {part: i for i, layer in enumerate(LAYERS) for part in layer.split()}
    upward = set()
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE)
        own = file.parts[0].removesuffix(".py")
        assert own in level, f"Give {own} a layer"
        upward |= {
            (file.as_posix(), p) for p in imported(path) if p != own and level[p] >= level[own]
        }
    assert upward == UPWARD
