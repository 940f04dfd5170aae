"""Reads the code blocks of the manual's pages, and runs their commands in a shell."""

import os
import re
import sys
from pathlib import Path

import psutil

from tests.needs import REPOSITORY

PAGES = ["README.md", *sorted(str(path.relative_to(REPOSITORY)) for path in (REPOSITORY / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


def typed(script, folder, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return psutil.Popen(["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, text=True, **options)
