"""`python -m hasched` is the `hasched` command."""

import sys

from hasched.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
