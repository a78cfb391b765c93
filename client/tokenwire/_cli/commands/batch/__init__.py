"""`tokenwire batch`: runs a file of prompts concurrently, and writes results that can be resumed."""
