"""From a file or a name to a ready model, ours or timm's, without a Runner."""
