"""`python -m shardfeed` is the `shardfeed` command, in a chosen interpreter."""

from shardfeed.daemon.cli.main import main

if __name__ == "__main__":
    main()
