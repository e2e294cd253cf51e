"""The same as `benchsuite install`."""

import sys

from benchsuite.cli import main

if __name__ == "__main__":
    sys.exit(main(["install", *sys.argv[1:]]))
