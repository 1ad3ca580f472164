"""Fast inference: fusion, export, and the benchmark."""
