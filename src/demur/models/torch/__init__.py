"""PyTorch models as feature extractors."""
