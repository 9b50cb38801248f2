"""Logged trials on disk: reading BOReL's folders and Minari's datasets, and writing the former."""
