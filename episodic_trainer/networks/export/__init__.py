"""Networks as predictors, and as files for other programs."""
