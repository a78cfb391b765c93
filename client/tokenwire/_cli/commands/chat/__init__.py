"""`tokenwire chat`: a multi-turn conversation in the terminal, with replies rendered as Markdown."""
