"""The subcommands of `tokenwire`."""
