"""The native runner: one C++ decoder for CPUs, which runs any ModelSpec."""
