"""Reading and writing checkpoints: their weights, their configs and tokenizers, and the code that they carry."""
