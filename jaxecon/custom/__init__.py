"""Estimators that are defined by a user's function."""
