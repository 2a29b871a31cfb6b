"""What a serving adapter may import beyond the public names."""
