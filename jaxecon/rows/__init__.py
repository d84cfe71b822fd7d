"""Data in blocks of rows: the passes over them, the design operator, groups and bases."""
