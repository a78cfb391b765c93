"""Every feature through every interface that offers it, beside a peer."""
