"""Tries every extra in a fresh environment: `python -m scripts.installs`."""

import sys

from scripts.environment import enter_environment

if __name__ == "__main__":
    enter_environment()
    from scripts.installs._check import main

    sys.exit(main())
