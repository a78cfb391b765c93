"""Long runs of calls, for `generate_many`, `tokenwire batch` and `tokenwire eval`."""
