"""Matplotlib figures of plain arrays."""
