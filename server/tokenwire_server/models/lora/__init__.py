"""Adapters as plain data: their files, and the low-rank form that every runner applies."""
