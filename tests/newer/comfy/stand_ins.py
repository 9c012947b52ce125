"""Gives an older ComfyUI the model classes of a newer one.

`tests/newer` is last on the path, so real ones go first.
"""

from comfy import conds, latent_formats, model_base, supported_models, supported_models_base


class _Picture(model_base.BaseModel):
    def __init__(self, config, transformer, device):
        super().__init__(config, model_base.ModelType.FLOW, device=device, unet_model=transformer)


class _WithPrefix(_Picture):
    @property
    def current_patcher(self):
        return vars(self).get("_patcher")

    @current_patcher.setter
    def current_patcher(self, patcher):
        vars(self)["_patcher"] = patcher
        if hasattr(self, "diffusion_model"):
            self.diffusion_model.current_patcher = patcher
            self.diffusion_model.reset_prefix_cache(patcher is not None)

    def extra_conds(self, **kwargs):
        references = kwargs.get("reference_latents")
        return super().extra_conds(**kwargs) | (
            {"ref_latents": conds.CONDList(references)} if references else {}
        )


class _WithEarlyBlocks(_Picture):
    def extra_conds(self, **kwargs):
        found, references = super().extra_conds(**kwargs), kwargs.get("reference_latents")
        if self.diffusion_model.flow_map:
            return found
        text, states = self.diffusion_model.preprocess_conds(kwargs["cross_attn"], references)
        found["txt_states"] = conds.CONDRegular(text)
        if references:
            found["ref_states"] = conds.CONDRegular(states)
            found["ref_shapes"] = conds.CONDConstant([tuple(one.shape[-2:]) for one in references])
        return found


class _WithPose(model_base.WAN21):
    def __init__(self, config, device):
        from comfy.ldm.wan.model_animate2 import WanAnimate2Model

        model_base.BaseModel.__init__(
            self, config, model_base.ModelType.FLOW, device, WanAnimate2Model
        )
        self.image_to_video = True

    def extra_conds(self, **kwargs):
        pose = kwargs.get("pose_video_latent")
        return super().extra_conds(**kwargs) | (
            {} if pose is None else {"pose_latents": conds.CONDRegular(pose)}
        )


class QwenImage21(supported_models_base.BASE):
    unet_extra_config, latent_format, sampling_settings = (
        {},
        latent_formats.Flux2,
        {"multiplier": 1.0, "shift": 2.0},
    )

    def get_model(self, state_dict, prefix="", device=None):
        from comfy.ldm.qwen_image21.model import QwenImage21Transformer2DModel

        return _WithPrefix(self, QwenImage21Transformer2DModel, device)


class Flux3(QwenImage21):
    def get_model(self, state_dict, prefix="", device=None):
        from comfy.ldm.flux3 import model

        return _WithEarlyBlocks(self, model.Flux3, device)


class WAN_Animate2(supported_models.WAN21_T2V):
    def get_model(self, state_dict, prefix="", device=None):
        return _WithPose(self, device)


for _host in (QwenImage21, Flux3, WAN_Animate2):
    vars(supported_models).setdefault(_host.__name__, _host)
