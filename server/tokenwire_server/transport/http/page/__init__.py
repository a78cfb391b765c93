"""The page at `GET /`, to chat with the model and compare adapters."""
