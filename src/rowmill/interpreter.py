"""Python's own settings, in the processes that are rowmill's. A caller's are left alone."""

import gc
import sys


def tune_for_rows() -> None:
    gc.set_threshold(20_000)  # rows make no cycles, and a scan every 700 objects costs a tenth
    sys.setswitchinterval(0.001)  # a full pipe waits this long for the thread that empties it
