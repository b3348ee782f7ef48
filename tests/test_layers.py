"""The package's structure: no import circle, and one home each for jaxprs and for hardware."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in ROOT.glob("jaxmcmc/**/*.py")
}


def imported(source):
    """Lazy imports and those inside functions count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def test_no_import_circle():
    graph = {name: SOURCES.keys() & set(imported(source)) for name, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def users_of(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


def test_one_file_reads_jaxprs():
    assert users_of(r"\.(eqns|invars|outvars|constvars)\b") == {"jaxmcmc.tracing.jaxpr"}


def test_one_file_asks_for_the_kind_of_device():
    assert users_of(r"on_cpu\(|default_backend|\.platform\b") == {"jaxmcmc.core.backend"}


def test_only_jaxs_public_modules_are_imported():
    assert not users_of(r"jax\._src")
