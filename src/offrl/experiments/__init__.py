"""One run from start to finish, offline or online."""
