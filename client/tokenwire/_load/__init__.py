"""Puts a load on a server and times it, for `tokenwire bench` and the project's benchmarks."""
