"""The backend for Apple's GPUs, through MLX."""
