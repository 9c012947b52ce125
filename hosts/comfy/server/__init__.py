"""What we add to ComfyUI's server: routes, reports, panels and the warm-up."""
