"""Options, the working directory, datasets, reports and the installed command. No algorithm."""

from pathlib import Path

__version__ = "0.2.0"

ROOT = Path(__file__).resolve().parent.parent
INSTALLED = __name__ != "support"  # in the wheel it is dscnl.support
