"""Tool calling: parsing and enforcing the formats in which models write calls."""
