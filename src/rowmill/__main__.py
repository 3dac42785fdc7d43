"""`python -m rowmill` is the same as `rowmill`."""

import sys

from rowmill.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
