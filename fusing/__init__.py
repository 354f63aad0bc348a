"""From a recipe and its parents to a checkpoint folder."""
