"""Reading and writing checkpoints: their weights, their companions and their code."""
