"""`python -m lightning_swap` is the `lightning-swap` command, for launchers such as `torchrun -m`."""

import sys

from lightning_swap.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
