"""Training a model, scoring it, and balancing its experts."""
