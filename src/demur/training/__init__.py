"""Training a classifier for out-of-distribution detection: the recipes and the training loop."""
