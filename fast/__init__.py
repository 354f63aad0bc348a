"""The fast paths. install.py is the one step that gives them to a model."""
