"""The manual's RL loop, which is also the test of `sglang.Engine`'s routes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.models import seeded_checkpoint
from support.server import environment
from support.targets import slow_on_cpu

PAGE = (Path(__file__).parents[2] / "docs" / "updates.md").read_text()

# Run before the example shuts its engine down.
OTHER_ROUTES = """\
    ok, message, _ = engine.update_weights_from_disk(folder)
    assert not ok and "no such folder" in message
    print("before:", compare(engine, path)[1])
    assert engine.update_weights_from_disk(path)[0] and compare(engine, path)[0]
    engine.shutdown()
"""


@slow_on_cpu
def test_the_served_policy_learns(tmp_path):
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example.replace("    engine.shutdown()\n", OTHER_ROUTES))
    command = [sys.executable, "-u", "train.py", str(seeded_checkpoint(tmp_path / "model", "moe"))]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=tmp_path,
            env=environment(tmp_path),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        process.wait(900)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert process.returncode == 0, output[-5000:]
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    assert rewards[-1] > rewards[0] + 0.2, rewards
    assert "before: the live weights differ" in output
