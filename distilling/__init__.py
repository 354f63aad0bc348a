"""`oblivion distill`: teach a fusion's host what the fusion predicts, to get one ordinary model."""
