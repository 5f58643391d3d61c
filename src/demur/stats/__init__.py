"""Mergeable statistics, the torch modules that are fitted from them, clustering and confidence intervals."""
