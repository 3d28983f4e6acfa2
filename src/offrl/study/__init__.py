"""Many runs: the grid, its workers, statistics and the report."""
