"""What follows a fit: tests, marginal effects, diagnostics and the bootstrap."""
