"""Arrays or a formula in, one validated sample out."""
