"""The cost of the Python around a model: beside an earlier commit, and on a simulated device."""
