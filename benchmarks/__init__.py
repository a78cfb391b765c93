"""Benchmarks. They measure real servers, as ratios within one run."""
