"""`python -m marey`, which is the `marey` command."""

from marey._cli import main

main()
