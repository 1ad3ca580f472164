"""What a model found in a picture, whatever ran it. None of this needs torch."""
