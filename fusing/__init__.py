"""The commands that build checkpoints from other models: `scan`, `fuse`, `extract` and `attach`."""
