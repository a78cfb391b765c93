"""Checks and measures the GPU path on a host that has no network. See docs/contributing.md."""
