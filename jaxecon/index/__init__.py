"""Models whose loss depends on linear indices: fitting, separation, prediction and effects."""
