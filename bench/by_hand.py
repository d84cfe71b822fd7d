"""Estimators batched by hand for `(reps, k, n)` designs, in NumPy or CuPy, with no checks."""


def _weighted_gram(X, weights):
    return (X * weights[:, None]) @ X.swapaxes(1, 2)


def _fitted(X, coef):
    return (coef[:, None] @ X)[:, 0]


def batched_ols(xp, X, y):
    bread = xp.linalg.inv(X @ X.swapaxes(1, 2))
    coef = (bread @ (X @ y[..., None]))[..., 0]
    return coef, bread @ _weighted_gram(X, (y - _fitted(X, coef)) ** 2) @ bread


def batched_logit(xp, X, y):
    coef = xp.zeros(X.shape[:2])
    for _ in range(30):
        p = 1 / (1 + xp.exp(-_fitted(X, coef)))
        hessian = _weighted_gram(X, p * (1 - p))
        step = xp.linalg.solve(hessian, X @ (y - p)[..., None])[..., 0]
        coef += step
        if abs(step).max() < 1e-8:
            break
    return coef, xp.linalg.inv(hessian)


def batched_quantile(xp, X, y):
    """The median by reweighted least squares, which is only approximate."""
    weights = xp.ones_like(y)
    for _ in range(50):
        coef = xp.linalg.solve(_weighted_gram(X, weights), X @ (weights * y)[..., None])[..., 0]
        weights = 1 / xp.maximum(abs(y - _fitted(X, coef)), 1e-6)
    return (coef,)


def batched_lasso(xp, X, y, lam=0.1):
    """Coordinate descent on the Gram matrix."""
    gram, moments, coef = (
        X @ X.swapaxes(1, 2) / y.shape[1],
        (X @ y[..., None])[..., 0] / y.shape[1],
        xp.zeros(X.shape[:2]),
    )
    for _ in range(200):
        before = coef.copy()
        for j in range(X.shape[1]):
            partial = moments[:, j] - (gram[:, j] * coef).sum(1) + gram[:, j, j] * coef[:, j]
            coef[:, j] = xp.sign(partial) * xp.maximum(abs(partial) - lam * (j > 0), 0) / gram[:, j, j]
        if abs(coef - before).max() < 1e-9:
            break
    return (coef,)
