"""Files, downloads and progress bars, as all commands share them."""
