"""What a batch holds: `Field`, `OneOf`, and the way from a stored value to a batch of them."""
