"""What we know of ComfyUI's models, their attention, their weights and their patches."""
