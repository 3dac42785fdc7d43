import subprocess
import sys

# A worker whose parent says nothing until it has imported all that it can.
IDLE_WORKER = """
import sys, threading, types
from rowmill.executors import child

def peek():
    while f"rowmill.{child._LIKELY[-1]}" not in sys.modules:
        threading.Event().wait(0.01)

child._import_while_waiting(types.SimpleNamespace(peek=peek))
print(sorted({"jinja2", "psutil", "numpy"} & set(sys.modules)))
"""


def test_an_idle_worker_imports_ahead_but_leaves_numpy_for_its_thread_count():
    said = subprocess.check_output([sys.executable, "-c", IDLE_WORKER], text=True)
    assert said.strip() == "['jinja2', 'psutil']"
