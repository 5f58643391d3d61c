"""Novelty detection in a batch, with false discovery rate (FDR) control."""
