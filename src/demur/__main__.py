"""`python -m demur`, which `torchrun -m demur` needs."""

from demur.cli import main

main()
