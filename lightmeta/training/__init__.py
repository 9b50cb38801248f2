"""The machinery behind ``Method``: graph capture, ranks, random state and bookkeeping. Not public."""
