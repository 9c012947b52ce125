"""Where our nodes meet a sampler: ComfyUI as the host of a run."""
