"""The native runner: one small C++ dense decoder for CPUs."""
