"""Edited copies of the installed SGLang, as a later release or a trainer's fork would be."""

import os
import shutil
from pathlib import Path

import sglang


def ahead_on_path(*folders):
    """Environment variables under which Python imports from these folders first."""
    paths = [*map(str, folders), *filter(None, [os.getenv("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def fork(folder, version, edits=None):
    """Put SGLang into `folder`, with `edits` as {file: (old text, new text)}. Returns `folder`."""
    copy = folder / "sglang"
    shutil.copytree(Path(sglang.__file__).parent, copy, copy_function=os.symlink)
    edits = {"_version.py": (repr(sglang.__version__), repr(version)), **(edits or {})}
    for name, (old, new) in edits.items():
        text = (copy / name).read_text()
        assert old in text
        (copy / name).unlink()  # or the write would follow the link into the installed file
        (copy / name).write_text(text.replace(old, new))
    return folder
