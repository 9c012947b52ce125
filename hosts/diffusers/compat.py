"""The one place that reaches into the private parts of diffusers, transformers, peft and accelerate."""
