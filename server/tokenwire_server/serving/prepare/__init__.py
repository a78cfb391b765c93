"""Request preparation, in the engine process: defaults, tokenizing, validation and images."""
