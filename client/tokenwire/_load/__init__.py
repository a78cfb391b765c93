"""A load generator and its statistics, for `tokenwire bench` and the project's benchmarks."""
