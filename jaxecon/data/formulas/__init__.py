"""Formulas, in which each term is one frozen function that the fit, predictions and effects all use."""
