"""Covariance estimators. Each takes scores and a bread, and knows nothing of the model behind them."""
