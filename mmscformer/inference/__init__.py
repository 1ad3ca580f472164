"""A trained model, ready for new pictures."""
