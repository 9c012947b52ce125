"""Keeps the table in docs/families.md true. What it says of each family is what the conformance suite tests."""

from collections import Counter

from blockstride.dev import ROOT
from blockstride.hosts.comfy.models.families import family_of
from blockstride.testbed import models, templates
from blockstride.testbed.miniatures import WITH_RECORD


def table():
    counts = Counter(model for _, kinds in templates.classified() for model in kinds)
    rows = {}
    for spec in WITH_RECORD.values():
        name = family_of(models.build(spec.host, spec.config, "meta").diffusion_model)[0].name
        rows.setdefault(name, ["yes", "yes", "yes", {}])[3].update(dict.fromkeys(spec.scenes))
    rows |= {
        templates.INSPECTED: ["by inspection", "Ulysses, without a record", "yes", {}],
        templates.UNET: ["no", "Ulysses, but for the convolutions", "yes", {}],
    }
    assert set(counts) <= set(rows)
    for name, (*features, scenes) in rows.items():
        yield f"| {' | '.join([name, *features, ', '.join(scenes).replace('_', ' '), str(counts[name])])} |"


def test_every_official_template_with_a_sampler_is_classified():
    classified = list(templates.classified())
    assert len(classified) == 210
    assert [name for name, kinds in classified if not kinds] == []


def test_the_manual_has_the_true_table():
    expected = "\n".join(table())
    assert f"---|\n{expected}\n\n" in (ROOT / "docs/families.md").read_text(), f"The table should be:\n{expected}"
