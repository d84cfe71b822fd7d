"""Special functions, distributions and dense linear algebra."""
