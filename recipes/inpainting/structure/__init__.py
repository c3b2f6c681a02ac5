"""What guides ZITS's generator: structure maps (edges and lines), and the hole's encoding."""
