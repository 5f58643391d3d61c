"""Self-contained HTML reports and the table of a guard's settings."""
