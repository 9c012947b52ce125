"""Blockstride for diffusers pipelines. Importing it needs no ComfyUI."""
