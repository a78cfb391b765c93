"""The service that every transport calls: admission, named adapters, metrics and logs."""
