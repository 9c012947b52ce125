"""What Blockstride adds to ComfyUI's server: routes and the warm-up."""
