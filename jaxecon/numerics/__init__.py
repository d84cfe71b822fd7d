"""Arithmetic and control flow that the rest of the package is built on."""
