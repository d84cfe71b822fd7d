"""Solvers for linear programs."""
