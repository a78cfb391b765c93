"""Classifiers and embedders: which a folder holds, and what follows its last layer."""
