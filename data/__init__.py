"""Reading data, and cutting it into rows of tokens."""
