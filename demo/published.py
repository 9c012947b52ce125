"""The published, trained weights that the demo, the tests and the quality benchmark use."""

from pathlib import Path

UNET, VAE = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"
FILE, _MEGABYTES = "diffusion_pytorch_model.safetensors", {UNET: 143, VAE: 335}


def fetch(name: str) -> Path:
    """From Hugging Face's cache, into which the first call downloads it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, FILE), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(name, FILE))
    except OSError as error:
        raise SystemExit(
            f"This needs {FILE} of {name} ({_MEGABYTES[name]} MB) from huggingface.co, and "
            "could not download it "
            f"({type(error).__name__}). Connect once, or run `hf download {name} {FILE}` on "
            "another machine and copy "
            "its Hugging Face cache here. HF_HOME names the cache's folder."
        ) from None
