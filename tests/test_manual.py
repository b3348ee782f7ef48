"""The code in the manual runs, and the kernel that it shows is right."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "gibbs.md",
        "derived-gibbs.md",
        "kernels.md",
        "pipelines.md",
        "choosing.md",
        "long-runs.md",
        "ecosystem.md",
        "../README.md",
    ],
)
@pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")
@pytest.mark.slow
def test_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})
