"""From text and images to the arguments of a forward pass."""
