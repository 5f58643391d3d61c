"""Post-training int8 quantization of ONNX graphs. Nothing here imports torch."""
