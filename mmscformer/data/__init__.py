"""What every task needs to read and draw a dataset. Importing this package imports no torch."""
