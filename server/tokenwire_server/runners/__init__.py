"""The ways to run a model: a decoder on the native CPU runner or the torch runner, and an encoder."""
