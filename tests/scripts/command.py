"""The `oblivion` command."""

from oblivion.cli.main import main

main()
