"""`python -m tokenwire`."""

import sys

from tokenwire._cli import main

if __name__ == "__main__":
    sys.exit(main())
