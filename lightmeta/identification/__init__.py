"""Finding the parameters with which a simulator explains the logs of a real machine."""
