import re
from pathlib import Path

import mxfp8_kernels

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_the_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert (names["y"].shape, names["z"].shape) == ((4, 512), (4, 256))


def test_every_public_name_is_documented():
    assert [name for name in mxfp8_kernels.__all__ if f"`{name}" not in PAGE] == []
