"""Optimizers. A solver takes a function and knows nothing of models or data."""
