"""Classifiers and embedders as transformers loads them."""
