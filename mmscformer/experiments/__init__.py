"""The paper's experiments besides training: speed, robustness, feature plots and result tables."""
