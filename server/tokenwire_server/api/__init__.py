"""Requests, replies, limits and errors as plain data, shared by every transport and backend."""
