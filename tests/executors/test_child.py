import subprocess
import sys

WAIT = """
import sys, threading, types
from rowmill.executors import child

child._import_while_waiting(types.SimpleNamespace(peek=lambda: wait()))
print(sorted({"jinja2", "psutil", "numpy"} & set(sys.modules)))
"""
UNTIL_THE_LAST = """
def wait():
    while f"rowmill.{child._LIKELY[-1]}" not in sys.modules:
        threading.Event().wait(0.01)
"""


def test_an_idle_worker_imports_ahead_but_leaves_numpy_for_its_thread_count():
    said = subprocess.check_output([sys.executable, "-c", UNTIL_THE_LAST + WAIT], text=True)
    assert said.strip() == "['jinja2', 'psutil']"
