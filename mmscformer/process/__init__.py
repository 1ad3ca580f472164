"""The running process, apart from any job in it."""
