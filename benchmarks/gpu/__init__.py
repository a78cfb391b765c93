"""The server on a GPU, on random weights, so that it needs no network."""
