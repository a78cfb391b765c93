"""The routes of classifiers and embedders."""
