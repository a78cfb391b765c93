"""Speculative decoding: the sources of draft tokens, and the estimate of which of those pay."""
