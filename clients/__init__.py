"""What runs inside a trainer: the client, its streams, and the mlx and torch adapters."""
