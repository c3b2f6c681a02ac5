"""Box arithmetic, cropping, and decoding the network's output into a box."""

Size = tuple[int, int]
"""An image's width and height."""
