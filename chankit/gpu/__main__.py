"""`python -m chankit.gpu` checks the machine's device against NumPy."""

import sys

from chankit._selfcheck.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
