"""Converts between the client's types and gRPC's messages and statuses."""
