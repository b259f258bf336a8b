"""`python -m monai_ext`, which is the form that torchrun can start."""

import sys

from monai_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
