"""From a Config to a Deployment: the only code that picks a backend and wires the parts together."""
