"""From inputs to final decisions: the predictor, its torch and ONNX Runtime backends, and scoring jobs."""
