"""What an operator sees of each call: metrics, a log line and a span. None of them holds a caller's text."""
