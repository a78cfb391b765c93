"""Images: decoding files, and running the model's processor and vision tower on them."""
