"""The formats of guard files, memory files and exported ONNX files, and their migrations."""
