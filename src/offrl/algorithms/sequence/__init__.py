"""Methods that model sequences, or are conditioned on an outcome."""
