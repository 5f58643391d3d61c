"""The case store: persisted decisions and reviews, and drift monitoring over them. It does not import torch."""
