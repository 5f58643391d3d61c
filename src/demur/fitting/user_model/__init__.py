"""Fitting a guard around a user's own model, and checking that the model is run as it was trained."""
