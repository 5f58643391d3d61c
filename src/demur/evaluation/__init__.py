"""Evaluation of a fitted guard on labeled test data, and the drift test for unlabeled batches."""
