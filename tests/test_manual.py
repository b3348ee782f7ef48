"""The manual's code runs, its links resolve, and its API page is that of the code."""

import functools
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxmcmc as mc

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CHEAP = {"README.md"}


def text(page):
    return PAGES[page].read_text("utf-8")


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", text(page), re.DOTALL))


def prose(page):
    return re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page not in CHEAP))
        for page in PAGES
        if code(page)
    ],
)
@pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code(page), {"__name__": "manual"})
    plt.close("all")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.name), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", text("README.md"))) == set(PAGES) - {"README.md"}


def written(name, value):
    """A name as the API page gives it: with its signature, if users call it."""
    not_called = mc.Kernel, mc.Result, mc.State, mc.SamplingWarning, mc.testing.Report
    if not callable(value) or value in not_called:
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def public(prefix, module):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public(f"{prefix}.{name}", value)
        else:
            yield written(f"{prefix}.{name}", value)


def members(prefix, cls):
    for name, value in inspect.getmembers(cls):
        offered = inspect.isfunction(value) or isinstance(
            value, property | functools.cached_property
        )
        if offered and name[0] != "_" and name not in ("replace", "requirements"):
            yield written(f"{prefix}.{name}", value)


def test_the_api_page_has_every_public_name_and_signature_and_no_other():
    expected = {
        *public("mc", mc),
        *members("result", mc.Result),
        *(f"result.{field}" for field in ("draws", "warmup_draws", "stats", "state")),
        *members("sampler", type(mc.RandomWalk().bind(None))),
        written("kernel.bind", mc.Kernel.bind),
    }
    assert set(re.findall(r"`((?:mc|result|sampler|kernel)\.[^`]+)`", text("api.md"))) == expected


def test_every_kind_of_problem_is_explained():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("jaxmcmc/**/*.py"))
    kinds = set(re.findall(r'Problem\(\s*"(\w+)"', source))
    manual = "".join(map(text, PAGES))
    assert len(kinds) > 15 and not [kind for kind in kinds if f"`{kind}`" not in manual]
