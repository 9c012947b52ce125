import pytest


def backend(name):
    return "AttentionBackend", {"backend": name}


@pytest.mark.parametrize("degrees", [{}, {"ulysses": 2}, {"ring": 2}])
def test_a_registered_backend_attends_here_and_on_ranks(comfy, watch, degrees):
    seen, plain = watch(), comfy.sample("flux")
    register = comfy.patch("register_backend", called="logged", path=str(seen.path))
    ours = comfy.sample(
        "flux", register, backend(" Logged "), *[comfy.parallel(2, **degrees)] * bool(degrees)
    )
    assert ours.differs_by(plain) < 1e-4 and ours.report("AttentionBackend")["backend"] == "logged"
    assert (
        len(seen.by_process()) == (2 if degrees else 1) and min(seen.by_process().values()) >= 3 * 4
    )
    assert ("so ranks gathered all keys" in ours.notices("AttentionBackend")) == ("ring" in degrees)


def test_comfyuis_own_backends_serve_windows_and_compiled_blocks(comfy):
    def run(*steps):
        return comfy.sample("wan", ("FastAttention", {}), *steps, steps=5, shape=(1, 16, 4, 12, 14))

    plain, split = run(), run(backend("split"))
    assert split.report("FastAttention")["window"] > 0
    assert (
        0 < split.differs_by(plain) < 1e-4 and 0 < run(backend("sub_quad")).differs_by(plain) < 1e-4
    )
    assert run(backend("sdpa")).differs_by(plain) == 0
    assert run(("Compile", {"backend": "eager"}), backend("split")).differs_by(split) == 0


def test_another_packs_override_still_runs(comfy, watch):
    seen = watch()
    ours = comfy.sample("wan", backend("split"), seen.step())
    assert seen.calls() and "Another node overrides attention" in ours.notices("AttentionBackend")
    assert ours.differs_by(comfy.sample("wan", backend("split"))) == 0


def test_a_missing_backend_falls_back_with_a_notice(comfy, watch):
    plain, seen = comfy.sample("wan"), watch()
    for name, steps in (("sage3", ()), ("of another machine", ()), ("sage", [comfy.parallel(2)])):
        # ComfyUI's process then has sage, and its ranks do not.
        before = [comfy.patch("register_backend", called=name, path=str(seen.path))] * bool(steps)
        ours = comfy.sample("wan", *before, backend(name), *steps)
        assert f"The backend {name!r} is not available" in ours.notices("AttentionBackend")
        assert (
            ours.report("AttentionBackend")["summary"].startswith("not used")
            and ours.differs_by(plain) < 1e-4
        )
    assert not seen.calls()
