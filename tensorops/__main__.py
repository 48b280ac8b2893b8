"""`python -m tensorops`."""

import sys

from tensorops.cli import main

if __name__ == "__main__":
    sys.exit(main())
