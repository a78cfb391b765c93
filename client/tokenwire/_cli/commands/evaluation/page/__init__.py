"""The page of `tokenwire eval --report`: one HTML file, with no script and nothing to fetch."""
