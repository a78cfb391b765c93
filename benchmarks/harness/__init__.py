"""What the benchmarks share: starting servers, sending load, random weights and tables of results."""
