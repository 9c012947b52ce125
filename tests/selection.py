"""Which tests run where, as patterns of their ids."""

_RELATIVES = (
    "wan_i2v|wan_fun|wan_5b|wan_camera|wan_s2v|wan_animate|lumina|chroma|hunyuan15|flux2|ltx"
)
_RELATIVES += "|kandinsky|omnigen|ernie|cosmos|wan_scail|mage|anima|krea|pixart|sd35|hunyuan|qwen"
_USUAL_SAMPLERS = (
    "euler|euler_ancestral|euler_cfg_pp|heun|dpm_2|dpm_adaptive|dpmpp_2m_sde|res_multistep|uni_pc"
)
_USUAL_SAMPLERS += "|res_multistep_ancestral"
_VARIED = "ltx2|wan_vace|hunyuan15|cosmos|HiDreamO1|SeedVR2|CogView4|Sana(?=T)|Latte|Nucleus|Cosmos3|StableAudioDiT"
_TEMPLATES = "image_z_image_turbo|gsl_starter_1_2|video_wan2_2_14B_s2v|video_ltx2_3_t2v|flux_schnell|image_qwen_image"

# Only `dev.py test --all` runs these. Each repeats a test on a near relative, or takes long.
LONG = (
    rf"test_conformance.py::(?!test_two_and_three|test_a_skip|test_the_record).*\[({_RELATIVES})\]",
    rf"test_conformance.py::test_a_skip.*\[({_RELATIVES})-DBPrune\]",
    r"test_conformance.py::test_two_and_three.*-(face|inpaint)\]",
    rf"test_conformance.py::test_two_and_three.*\[(?!(lumina|chroma|anima|pixart|sd35)-)({_RELATIVES})-None\]",
    r"test_fake_card.py::.*\[(flux1|qwen)(?!-\{'ulysses)",
    r"test_each_pair_of_axes_does\[(?!.*(tensor|pipeline))",
    r"test_pipefusion.py::test_a_block_cache_skips_within_bands\[\{'ranks'",
    r"test_techniques_compose.*\[Compile-by_place",
    r"test_newer.py::test_compiled_blocks.*\[(1-|2-anima)",
    r"diffusers/test_newer.py::.*(minimax_image|enable_pruning-(?!qwen21))",
    r"diffusers/test_families.py::test_each_axis.*\[(ring|data|cfg)-(?!flux1|wan|z_image)",
    rf"test_the_planned_memory_is_near_what_is_held\[({_RELATIVES})-",
    rf"test_every_sampler_gives_sound_output_with_each_node\[(?!({_USUAL_SAMPLERS})\])",
    rf"test_an_official_template_becomes.*\[(?!({_TEMPLATES})\])",
    r"test_it_tests_two_ranks_and_times_each_layout",
    r"test_eight_ranks_do_too",
    rf"test_every_model.py::.*\[(?!({_VARIED})\w*\])",
    r"test_patches.py::test_it_does_so_on_other_axes\[(across_heads-.*cfg|by_the_batch-.*(tensor|ring)|skip_by_value-.*ring)",
    r"test_under_every_axis_each_rank_does_half_of_the_controlnets_work\[(ring|data|pipeline)\]",
    r"test_a_short_run_saves_work_or_says_why_not\[6-",
    r"diffusers/test_families.py::test_a_cache_skips_the_same_on_ranks\[enable_cache-pipeline",
)
# These use signals, /dev/shm, namespaces or file modes.
LINUX = (
    "test_lifetime.py",
    "test_machines.py",
    "test_campaign.py",
    "workers/test_(pool|exchange)",
    "inductor",
    "torchrun",
)
LINUX += ("test_hidden_cards.py",)
