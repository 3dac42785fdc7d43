import re
import subprocess
import sys

import kill_soak


def test_a_short_soak_kills_jobs_and_loses_nothing():
    flags = "--kills", "8", "--scale", "0.15", "--kinds", "labels", "reuse", "ask"
    said = subprocess.run(
        [sys.executable, kill_soak.__file__, *flags], capture_output=True, text=True, check=False
    )
    assert said.returncode == 0, said.stderr
    assert "Every output equals an unbroken run's" in said.stdout
    assert sum(map(int, re.findall(r"(\d+) \w+ killed", said.stdout))) >= 8
