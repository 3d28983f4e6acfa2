"""The run folder, and what it records of how a run was made."""
