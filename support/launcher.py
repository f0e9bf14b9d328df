"""The installed `dscnl` command.

dscnl blood 0.3 [options]    is run_all.sh
dscnl 02 runs/blood-0.3      is one stage, from 01 to 05
dscnl experiments.sweep ...  is python -m experiments.sweep, and so on
"""

import os
import sys
from pathlib import Path


def main() -> None:
    here, words = Path(__file__).parent, sys.argv[1:]
    stages = {path.name[:2]: path for path in here.glob("0[1-5]_*.py")}
    stages |= {f"experiments.{path.stem}": path for path in here.glob("experiments/*.py")}
    if words and words[0] in stages:
        command = [sys.executable, str(stages[words[0]]), *words[1:]]
    else:
        command = ["bash", str(here / "run_all.sh"), *words]
    search = os.pathsep.join(filter(None, [str(here), os.environ.get("PYTHONPATH")]))
    names = {"PYTHON": sys.executable, "PYTHONPATH": search, "DSCNL_INSTALLED": "1"}
    os.execvpe(command[0], command, os.environ | names)
