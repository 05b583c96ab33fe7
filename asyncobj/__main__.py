"""`python -m asyncobj` runs the launcher."""

import os
import sys

if __name__ == "__main__":
    # Python has put the current folder first, where a user's `argparse.py` would be taken for ours.
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    from asyncobj._launch.command import main

    main()
