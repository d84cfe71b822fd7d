"""The public estimators, one file for each family."""
