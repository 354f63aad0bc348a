"""Loading a model, looking at it and talking to it."""
