"""Drafts that need no model: from the request's own text, from earlier replies, and from the grammar."""
