"""The installed `dscnl` command.

dscnl blood 0.3 [options]    is run_all.sh
dscnl 02 runs/blood-0.3      is one stage, from 01 to 05
"""

import os
import sys
from pathlib import Path


def main() -> None:
    here, words = Path(__file__).parent, sys.argv[1:]
    stages = {path.name[:2]: path for path in here.glob("0[1-5]_*.py")}
    if words and words[0] in stages:
        command = [sys.executable, str(stages[words[0]]), *words[1:]]
    else:
        command = ["bash", str(here / "run_all.sh"), *words]
    os.execvpe(command[0], command, os.environ | {"PYTHON": sys.executable, "DSCNL_INSTALLED": "1"})
