"""Set up a virtual environment in this checkout, then run the demo, the tests or the linters.

python3 run.py demo    both classic jobs, beside their exact answers; writes plots/
python3 run.py test    the tests; further arguments go to pytest
python3 run.py pymc    the tests of from_pymc. PyMC holds NumPy back, so run them last.
python3 run.py lint    ruff and mypy
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# What each task installs, and then runs.
TASKS = {
    "demo": (".", [["examples/mixture.py"], ["examples/normal_gibbs.py"]]),
    "test": (
        ".[test]",
        [["-m", "pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile"]],
    ),
    "pymc": (".[test,pymc]", [["-m", "pytest", "tests/test_pymc.py"]]),
    "lint": (
        ".[lint]",
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
}


def python(*arguments):
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def main(task=None, *arguments):
    if task not in TASKS:
        sys.exit(__doc__)
    package, commands = TASKS[task]
    if not any(PYTHON.parent.glob("pip*")):
        venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing what is missing into {HOME.name}", flush=True)
    python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", package)
    for command in commands:
        python(*command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
