"""Everything between a loss and a `Fit`, written once for all models."""
