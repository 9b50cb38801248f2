"""Checking, bounding and comparing what users set."""
