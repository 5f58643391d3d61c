"""ONNX models as feature extractors."""
