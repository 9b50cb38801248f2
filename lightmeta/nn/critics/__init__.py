"""Values of actions: means, quantiles, and distances to goals."""
