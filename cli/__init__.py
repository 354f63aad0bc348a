"""The `oblivion` command."""
