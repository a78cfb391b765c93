"""Server addresses: the default, validation and gRPC targets. The CLI imports this before gRPC loads."""

import ipaddress
from contextlib import suppress

from tokenwire._wire.values import as_text

DEFAULT_ADDRESS = "127.0.0.1:50051"


def checked_address(value: object) -> str:
    address = as_text("address", value)
    # gRPC takes a URL for a host name, and then blames DNS.
    if not address or address.startswith(("http://", "https://")):
        raise ValueError(f"address must be HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return address


def grpc_target(address: str) -> str:
    """The gRPC target for an address or a comma-separated list of replicas.

    gRPC takes a list only as IP addresses of one family, under that family's scheme.
    """
    if "," not in address or address.startswith(("ipv4:", "ipv6:")):
        return address
    replicas = [replica.strip() for replica in address.split(",")]
    hosts, _, ports = zip(*(replica.rpartition(":") for replica in replicas), strict=True)
    with suppress(ValueError):
        (version,) = {ipaddress.ip_address(host.strip("[]")).version for host in hosts}
        if all(port.isdecimal() for port in ports):
            return f"ipv{version}:{','.join(replicas)}"
    raise ValueError(
        f"a list of addresses must be all IPv4 or all IPv6, each with its port, not {address!r}; "
        "to use names, give one that resolves to every replica, and turn on balancing"
    )
