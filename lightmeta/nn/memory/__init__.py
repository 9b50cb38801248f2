"""Summaries of the steps so far."""
