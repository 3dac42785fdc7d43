"""Python runs this at start. An editable install's finder would outrank PYTHONPATH."""

import sys

sys.meta_path[:] = [one for one in sys.meta_path if "_editable_" not in type(one).__module__]
