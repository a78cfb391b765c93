"""The link between the server's two processes: the front end with the ports, and the engine process."""
