"""Figures, drawn from plain arrays. Not public."""
