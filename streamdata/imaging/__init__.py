"""From encoded images to normalised tensors."""
