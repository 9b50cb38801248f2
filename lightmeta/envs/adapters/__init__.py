"""A user's Gymnasium env or vector env as a task family."""
