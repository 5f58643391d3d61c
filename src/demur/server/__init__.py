"""The HTTP server, its web pages, and ingestion into the case store."""
