"""The parts of `make bench`, each of which reports its own tables."""
