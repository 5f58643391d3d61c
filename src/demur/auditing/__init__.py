"""Dataset auditing: unreadable files, data leakage, outliers, label noise and duplicates."""
