"""Task families: the built-in ones, batched in torch where that is cheap, and any Gymnasium env."""
