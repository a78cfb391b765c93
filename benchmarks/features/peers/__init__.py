"""The peers. They run in the benchmark's process, from text to result, in float32 on torch's thread count."""
