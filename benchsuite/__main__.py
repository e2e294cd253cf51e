import os
import sys

# `python -m` puts the working folder first, where a user's secrets.py or random.py would replace Python's.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]

from benchsuite.cli import main

sys.exit(main())
