"""The one compiled loop, and the run folders that it writes."""
