# Writes sample.csv and results.json. Run from this folder: Rscript make.R
suppressMessages({
  library(sandwich); library(lmtest); library(car); library(marginaleffects); library(quantreg); library(glmnet)
  library(MASS); library(nnet); library(pscl); library(survival); library(ordinal); library(jsonlite)
  library(clubSandwich, include.only = c("vcovCR", "Wald_test", "constrain_zero"))
})
set.seed(20)
n <- 240
d <- data.frame(x = round(rnorm(n), 4), z = round(rexp(n) + 0.5, 4), f = sample(c("a", "b", "c"), n, TRUE),
                g = sample(12, n, TRUE), h = sample(9, n, TRUE), w = round(runif(n, 0.5, 3), 3),
                o = round(rnorm(n, sd = 0.2), 3))
index <- with(d, 0.8 * x - 0.4 * z + 0.6 * (f == "b") + rnorm(12, sd = 0.3)[g])
d$y <- round(1 + index + as.numeric(arima.sim(list(ar = 0.3), n)) * sqrt(d$z), 5)
d$b <- rbinom(n, 1, plogis(index))
d$count <- rnbinom(n, mu = exp(1.2 + 0.6 * index), size = 2) * rbinom(n, 1, plogis(1 - 0.5 * d$x))
d$level <- findInterval(index + rlogis(n), c(-1.5, 0, 1))
d$case <- rep(1:70, c(rep(3, 40), rep(4, 30)))
d$chosen <- as.numeric(ave(index - log(-log(runif(n))), d$case, FUN = function(u) u == max(u)))
write.csv(d, "sample.csv", row.names = FALSE)

out <- list()
se <- function(v) sqrt(diag(v))
test <- function(t) list(stat = t$statistic, pvalue = t$p.value)
tight <- glm.control(1e-15, 200)

m <- lm(y ~ x + z + f, d)
mw <- lm(y ~ x + z + f + offset(o), d, weights = w)
s <- summary(m)
out$ols <- list(coef = coef(m), se = se(vcov(m)), pvalue = coef(s)[, 4], r2 = s$r.squared, r2_adj = s$adj.r.squared,
                sigma = s$sigma, loglik = c(logLik(m)), aic = AIC(m), bic = BIC(m))
out$ols_weighted <- list(coef = coef(mw), se = se(vcov(mw)), loglik = c(logLik(mw)))
out$ols_origin <- list(r2 = summary(lm(y ~ 0 + x + z, d))$r.squared, r2_adj = summary(lm(y ~ 0 + x + z, d))$adj.r.squared)
out$ols_overall <- list(stat = s$fstatistic[1])
out$ols_overall_hc3 <- list(stat = waldtest(m, vcov = vcovHC(m))$F[2], pvalue = waldtest(m, vcov = vcovHC(m))[2, 4])
out$anova <- list(sum_sq = anova(m)[, 2], df = anova(m)[, 1], F = head(anova(m)[, 4], -1))
out$intervals <- list(confidence = t(predict(m, d[1:3, ], interval = "confidence")[, -1]),
                      prediction = t(predict(mw, d[1:3, ], interval = "prediction", weights = d$w[1:3])[, -1]))
l <- glm(b ~ x + z + f, binomial, d, control = tight)
for (k in 0:3) {
  type <- paste0("HC", k)
  out[[paste0("ols_", type)]] <- list(se = se(vcovHC(mw, type)))
  out[[paste0("logit_", type)]] <- list(se = se(vcovHC(l, type)))
}
out$ols_CR0 <- list(se = se(vcovCL(mw, ~g, type = "HC0", cadjust = FALSE)))
out$ols_CR1 <- list(se = se(vcovCL(mw, ~g, type = "HC1")))
out$ols_CR2 <- list(se = se(vcovCL(m, ~g, type = "HC2")))
out$ols_CR3 <- list(se = se(vcovJK(m, ~g, center = "estimate")))
out$ols_two_way <- list(se = se(vcovCL(lm(y ~ x, d), ~ g + case, type = "HC1")))
htz <- function(m, R) with(Wald_test(m, R, vcovCR(m, d$g, "CR2"), test = "HTZ"),
                           list(stat = Fstat, df = c(df_num, df_denom), pvalue = p_val))
out$CR2_contrast <- htz(m, rbind(c(0, 0, 0, 1, -1)))
out$CR2_joint <- htz(m, rbind(c(0, 1, 2, 0, 0), c(0, 0, 0, 1, -1)))
out$CR2_overall <- htz(m, constrain_zero(2:5))
out$CR2_dummies <- htz(lm(y ~ x + z + factor(g), d), constrain_zero(2:3))
out$ols_rows <- list(leverage = head(hatvalues(mw), 8))
out$logit_rows <- list(leverage = head(hatvalues(l), 8))
out$logit_CR1 <- list(se = se(vcovCL(l, ~g)))
for (kernel in c("Bartlett", "Parzen", "Quadratic Spectral")) {
  hac <- function(m) list(se = se(kernHAC(m, kernel = kernel, bw = 5, prewhite = FALSE, adjust = FALSE, tol = 0)))
  out[[paste0("ols_", kernel)]] <- hac(m)
  out[[paste0("logit_", kernel)]] <- hac(l)
}
out$breusch_pagan <- test(bptest(m))
out$breusch_pagan_original <- test(bptest(m, studentize = FALSE))
out$white <- test(bptest(m, ~ (x + z + f)^2 + I(x^2) + I(z^2), data = d))
out$breusch_godfrey <- test(bgtest(m, 3))
out$durbin_watson <- list(stat = dwtest(m)$statistic)
out$durbin_watson_exact <- list(pvalue = dwtest(lm(x ~ z, d[1:60, ]), exact = TRUE, iterations = 200)$p.value)
out$reset <- test(resettest(m))
out$vif <- list(value = vif(lm(y ~ x + z + I(z^2), d)))
out$wald <- with(linearHypothesis(m, c("x + 2*z = 0.1", "fb = fc"), vcov. = vcovHC(m, "HC1")), list(stat = F[2], pvalue = `Pr(>F)`[2]))
out$delta <- with(deltaMethod(l, "x / z"), list(coef = Estimate, se = SE))
small <- glm(b ~ x, binomial, d, control = tight)
out$lr <- list(stat = lrtest(small, l)$Chisq[2], pvalue = lrtest(small, l)[2, 5])
out$score <- list(stat = anova(small, l, test = "Rao")$Rao[2])
curve <- nls(I(y + 6) ~ a * exp(b * x) + c * z, d, list(a = 6, b = 0.1, c = 0), weights = w, control = list(tol = 1e-8))
out$nls <- list(coef = coef(curve), se = se(vcov(curve)), loglik = c(logLik(curve)))
out$nls_HC0 <- list(se = se(sandwich(curve)))

for (link in c("logit", "probit", "cloglog")) {
  r <- glm(b ~ x + z + f + offset(o), binomial(link), d, control = tight)
  out[[link]] <- list(coef = coef(r), se = se(vcov(r)), loglik = c(logLik(r)), loglik_null = -r$null.deviance / 2, bic = BIC(r))
}
r <- glm(b ~ x + z + f, quasibinomial, d, weights = w, control = tight)
out$logit_weighted <- list(coef = coef(r), se = se(vcovHC(r, "HC1")))
r <- glm(b ~ x * f + z + I(z^2), binomial, d, control = tight)
effects <- function(...) with(avg_slopes(r, numderiv = "richardson", ...), list(coef = estimate, se = std.error))
out$margins <- effects()
out$margins_by <- effects(variables = "x", by = "f")
out$margins_weighted <- effects(variables = "z", wts = "w")["coef"]
out$margins_eyex <- effects(variables = "z", slope = "eyex")["coef"]
out$margins_at <- effects(variables = "x", newdata = transform(d, z = 2))
out$auc <- list(auc = concordance(d$b ~ fitted(l))$concordance)

taus <- c(0.2, 0.5, 0.85)
for (kind in c("ker", "nid", "iid")) {
  tables <- lapply(taus, function(tau) coef(summary(rq(y ~ x + z, tau, d), se = kind)))
  out[[paste0("quantile_", kind)]] <- list(coef = sapply(tables, function(t) t[, 1]), se = sapply(tables, function(t) t[, 2]))
}
out$quantile_weighted <- list(coef = coef(rq(y ~ x + z, 0.3, d, weights = w)))
out$quantile_rank <- list(limits = t(coef(rq(y ~ x + z, 0.3, d, ci = TRUE, alpha = 0.1))[, 2:3]))
out$equal_slopes <- with(anova(rq(y ~ x + z, taus, d))$table, list(stat = Tn, pvalue = pvalue))
out$quantile_r2 <- list(r2_pseudo = 1 - rq(y ~ x + z, 0.3, d)$rho / suppressWarnings(rq(y ~ 1, 0.3, d))$rho)

X <- model.matrix(~ x + z + f + o + h, d)[, -1]
lambda <- c(0.2, 0.1, 0.05, 0.02, 0.005)
glmnet.control(epsnr = 1e-14, mxitnr = 200)
for (family in c("gaussian", "binomial", "poisson")) {
  y <- d[[c(gaussian = "y", binomial = "b", poisson = "count")[family]]]
  cv <- cv.glmnet(X, y, weights = d$w, offset = d$o, family = family, lambda = lambda, foldid = d$g %% 4 + 1,
                  alpha = if (family == "gaussian") 1 else 0.6, thresh = 1e-22, maxit = 1e7)
  out[[paste0("glmnet_", family)]] <- list(coef = as.matrix(coef(cv$glmnet.fit)), error = cv$cvm, se = cv$cvsd)
}

likelihood <- function(r, order = TRUE) list(coef = unlist(coef(r))[order], se = se(vcov(r))[order], loglik = c(logLik(r)))
out$poisson <- likelihood(glm(count ~ x + z + f + offset(o), poisson, d, control = tight))
r <- glm.nb(count ~ x + z + f, d, control = glm.control(1e-13, 500))
out$negbin <- list(coef = c(coef(r), 1 / r$theta), loglik = c(logLik(r)))
for (dist in c("poisson", "negbin")) {
  parts <- function(r) list(coef = c(coef(r), 1 / r$theta), loglik = c(logLik(r)), fitted = head(fitted(r), 3))
  out[[paste0("zero_inflated_", dist)]] <- parts(zeroinfl(count ~ x + z | x, d, dist = dist, reltol = 1e-15))
  out[[paste0("hurdle_", dist)]] <- parts(hurdle(count ~ x + z | x, d, dist = dist, reltol = 1e-15))
}
for (link in c("logit", "probit")) {
  r <- clm(factor(level) ~ x + z + f, data = d, link = link, control = list(gradTol = 1e-11))
  out[[paste0("ordered_", link)]] <- likelihood(r, c(4:7, 1:3))
}
r <- multinom(level ~ x + z, d, reltol = 1e-16, abstol = 0, maxit = 2000, trace = FALSE, Hess = TRUE)
out$multinomial <- list(coef = t(coef(r)), se = se(vcov(r)), loglik = c(logLik(r)))
out$conditional <- likelihood(clogit(chosen ~ x + z + f + strata(case), d, eps = 1e-11))
normal <- function(lower, upper) {
  r <- survreg(Surv(lower, upper, type = "interval2") ~ x + z, d, dist = "gaussian", control = list(rel.tolerance = 1e-13))
  list(coef = c(coef(r), r$scale), se = se(vcov(r)) * c(1, 1, 1, r$scale), loglik = r$loglik[2], loglik_null = r$loglik[1])
}
clipped <- pmin(pmax(d$y, 0), 2)
out$tobit <- normal(ifelse(clipped == 0, NA, clipped), ifelse(clipped == 2, NA, clipped))
out$interval <- normal(ifelse(d$y < -1, NA, pmin(floor(d$y), 2)), ifelse(d$y >= 2, NA, pmax(floor(d$y) + 1, -1)))

flat <- lapply(out, lapply, function(values) unname(c(values)))
lines <- sprintf('"%s": %s', names(flat), sapply(flat, toJSON, digits = I(15)))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "results.json")
