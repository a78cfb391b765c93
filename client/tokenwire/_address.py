"""Where a server listens. The CLI reads this before it loads gRPC."""

from tokenwire._values import as_text

DEFAULT_ADDRESS = "127.0.0.1:50051"


def checked_address(value: object) -> str:
    address = as_text("address", value)
    # gRPC takes a URL for a host name, and then blames DNS.
    if not address or address.startswith(("http://", "https://")):
        raise ValueError(f"address must be HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return address
