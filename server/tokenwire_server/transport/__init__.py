"""The network front ends, gRPC and HTTP, and what they share: API keys, TLS and call reporting."""
