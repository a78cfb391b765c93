"""Runs the Dockerfile's CPU target in a Debian root, on a machine that has no Docker engine."""
