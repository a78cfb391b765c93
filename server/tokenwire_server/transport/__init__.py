"""The only code that sees protobuf messages."""
