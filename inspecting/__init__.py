"""Describing a model or a recipe without loading its weights."""
