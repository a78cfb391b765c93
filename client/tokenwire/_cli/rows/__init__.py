"""What `tokenwire batch` and `tokenwire eval` share: the rows of a file."""
