"""Files, progress bars and questions about a model, as all commands share them."""
