"""`ramet bench`. docs/benchmarks.md gives the method."""
