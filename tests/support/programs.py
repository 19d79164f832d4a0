"""Programs that only some tests need."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest


def required(name):
    """Its path. Without it the test is skipped, but not in CI, which installs them all."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def installed(package):
    """The folder whose node_modules holds an npm package. It appears whole, so runs cannot clash."""
    folder = Path(__file__).parents[2] / ".tools" / f"npm-{package.rpartition('/')[2]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "package")
            options = ["--no-package-lock", "--no-save", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run([required("npm"), "install", *options, "--prefix", draft, package], check=True)
            with suppress(OSError):
                draft.rename(folder)
    return folder
