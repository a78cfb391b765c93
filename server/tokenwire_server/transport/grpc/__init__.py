"""The gRPC transport, which is the only code that sees protobuf."""
