"""From raw observations and rewards to what networks read."""
