"""Distributions over actions, for a critic's gradient or for likelihood ratios."""
