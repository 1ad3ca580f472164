"""The other studies of the paper: speed, robustness, feature plots and tables."""
