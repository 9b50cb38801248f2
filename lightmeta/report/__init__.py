"""Pictures of one run, and the report that compares several. Not public."""
