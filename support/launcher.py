"""The installed `dscnl` command.

dscnl blood 0.3 [options]    is run_all.sh
dscnl 02 runs/blood-0.3      is one stage, from 01 to 05
dscnl experiments.sweep ...  is python -m experiments.sweep, and so on
"""

import os
import sys

from support import ROOT


def main() -> None:
    words = sys.argv[1:]
    scripts = {path.name[:2]: path for path in ROOT.glob("0[1-5]_*.py")}
    scripts |= {f"experiments.{path.stem}": path for path in ROOT.glob("experiments/*.py")}
    if words and words[0] in scripts:
        command = [sys.executable, str(scripts[words[0]]), *words[1:]]
    else:
        command = ["bash", str(ROOT / "run_all.sh"), *words]
    os.execvpe(command[0], command, os.environ | {"PYTHON": sys.executable})
