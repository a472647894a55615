"""`python -m shardwright`, which is also how `torchrun -m` starts the command line."""

import sys

from shardwright._cli import main

if __name__ == "__main__":
    sys.exit(main())
