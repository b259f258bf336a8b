"""Finding scans and reading their files."""
