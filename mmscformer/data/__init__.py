"""Dataset reading and drawing that all tasks share. Importing this package does not load torch."""
