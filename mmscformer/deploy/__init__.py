"""Fast inference: fusion, ONNX, and counting."""
