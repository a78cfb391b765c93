"""Starts the ranks of --tensor-parallel, and keeps them in step."""
