"""Scoring a model on held-out data, and comparing a fusion with its parents."""
