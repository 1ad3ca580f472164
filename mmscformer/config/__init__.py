"""Loading configs, and checking the options that change them."""
