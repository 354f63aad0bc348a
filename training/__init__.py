"""Training a model, and balancing the load on its experts."""
