"""Validates API and admin keys and makes their metadata. No error message may hold any part of a key."""

Metadata = tuple[tuple[str, str], ...]

# gRPC servers start to refuse calls at 8 KiB of metadata in all.
_MAX_CHARACTERS = 4096


def checked_key(name: str, value: object) -> str:
    # Not as_text, whose errors quote the value.
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not 1 <= len(value) <= _MAX_CHARACTERS:
        raise ValueError(f"{name} must have 1 to {_MAX_CHARACTERS} characters")
    if not (value.isascii() and value.isprintable()) or value != value.strip():
        raise ValueError(
            f"{name} cannot be sent as gRPC metadata: it must be printable ASCII, "
            "with no line break and no space at either end"
        )
    return value


def key_metadata(name: str, key: object) -> Metadata:
    return () if key is None else (("authorization", f"Bearer {checked_key(name, key)}"),)
