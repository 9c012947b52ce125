"""The rest of a workflow on ranks: VAEs, text encoders, ControlNets and diffusers pipelines."""
