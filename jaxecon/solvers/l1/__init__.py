"""Solvers for penalized least squares and likelihoods."""
