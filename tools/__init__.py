"""The commands that need no running ComfyUI."""
