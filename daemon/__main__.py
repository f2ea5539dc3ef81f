"""`python -m shardfeed.daemon` is the `shardfeed` command, in a chosen interpreter."""

from shardfeed.daemon.cli.main import main

main()
