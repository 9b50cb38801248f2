"""From steps to a belief about the task."""
