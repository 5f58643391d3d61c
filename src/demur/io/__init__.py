"""Decoding of files, uploads and in-memory images into frames at the model's input size."""
