"""Options, the working directory, datasets, reports and the installed command. No algorithm."""

from pathlib import Path

__version__ = "0.5.0"

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = __name__.removesuffix("support")  # "dscnl." when installed, and "" in a checkout
