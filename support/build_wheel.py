"""Hatch's build hook: put the same files in a package, so that no `common` lands in site-packages.

The checkout's scripts say `import common`. Their copies say `from dscnl import common`.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ["collection", "methods", "folders", "support", "experiments", "tests", "docs"]
LEFT_OUT = ["__pycache__", "results", "old_runs"]
OURS = "(common|collection|methods|folders|support|experiments)"


def as_package(source: str) -> str:
    source = re.sub(rf"^( *)import {OURS}$", r"\1from dscnl import \2", source, flags=re.M)
    source = re.sub(rf"^( *)from {OURS}\b", r"\1from dscnl.\2", source, flags=re.M)
    return re.sub(r'(?<=import_module\(")(?=0\d_)', "dscnl.", source)


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.folder = tempfile.TemporaryDirectory()
        package = Path(self.folder.name)
        for name in FOLDERS:
            shutil.copytree(root / name, package / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for path in [*root.glob("0[1-5]_*.py"), root / "common.py", root / "run_all.sh"]:
            shutil.copy(path, package)
        shutil.copy(root / "support/api.py", package / "__init__.py")
        for path in package.rglob("*.py"):
            path.write_text(as_package(path.read_text("utf-8")), "utf-8")
        build_data["force_include"][str(package)] = "dscnl"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
