"""Methods that are conditioned on a statistic of an example."""
