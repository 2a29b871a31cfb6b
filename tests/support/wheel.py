"""The plugin as pip installs it from a wheel, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install_wheel(folder):
    """Returns the folder to put on Python's path."""
    source, site = folder / "source", folder / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index"]
    build = ["wheel", *offline, "--no-build-isolation", "-w", folder, source]
    subprocess.run([*pip, *build], check=True)
    subprocess.run([*pip, "install", *offline, "-t", site, *folder.glob("*.whl")], check=True)
    shutil.rmtree(source)
    return site
