"""Reads a user's data and turns it into tokens: files and data sets -> records -> documents -> rows of tokens."""
