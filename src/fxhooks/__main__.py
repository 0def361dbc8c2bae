"""``python -m fxhooks``."""

import sys

from fxhooks.cli import main

if __name__ == "__main__":
    sys.exit(main())
