"""`python train.py ARGS` is `sppcls train ARGS`."""

import sys

from sppcls.cli import run_program

if __name__ == "__main__":
    run_program(["train", *sys.argv[1:]])
