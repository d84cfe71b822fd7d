"""Solvers for smooth objectives."""
