"""What estimators and tests return."""
