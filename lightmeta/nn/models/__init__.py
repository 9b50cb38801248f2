"""Models of observations and of dynamics."""
