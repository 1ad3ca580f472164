"""The readers of label files, one for each format."""
