"""ComfyUI's pool of ranks, and how models get there."""
