"""The server's settings, from flags, variables and a TOML file."""
