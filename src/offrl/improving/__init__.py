"""From logs to the best policy that they can defend."""
