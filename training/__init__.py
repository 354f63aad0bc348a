"""Reading data, training on it and scoring it."""
