"""Worker processes, and how jobs and tensors reach them."""
