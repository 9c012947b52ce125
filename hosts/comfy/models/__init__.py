"""Describes ComfyUI's models: their blocks, attention, weights and patches."""
