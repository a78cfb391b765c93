"""The tokenwire server. Its flags and its wire contract are public; these modules are not."""
