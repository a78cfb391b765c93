"""From a Config to a Deployment: choose a backend, compare it with transformers, size its cache."""
