"""Incremental learning: updating a guard from reviewed images and its stored features, without the training images."""
