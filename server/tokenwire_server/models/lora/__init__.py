"""peft adapters: their files, loading them with peft, and applying plain ones ourselves."""
