"""--max-buffer-bytes: each call's memory is estimated, and reserved from a quota."""
