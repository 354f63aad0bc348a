"""Files, downloads, errors and progress bars, as all commands share them."""
