"""gRPC: the only code that sees protobuf."""
