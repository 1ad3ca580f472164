"""Runs, fuses and exports a trained model. The ONNX path imports no torch."""
