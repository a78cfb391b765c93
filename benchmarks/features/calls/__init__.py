"""Each feature as a call through each interface. Building the request and reading the reply are timed."""
