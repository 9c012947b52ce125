"""Which request overrules which, what Accelerate leaves to others, and what gives way."""

import pytest

from blockstride.core.models.compiled import CompileSettings
from blockstride.core.optimizations.backend import Backend
from blockstride.core.optimizations.block_cache.optimization import BlockCache
from blockstride.core.optimizations.compilation import Compilation
from blockstride.core.optimizations.step_cache.auto_cache import AutoCache
from blockstride.core.policy.precedence import (
    BACKEND,
    CACHE,
    CHUNKS,
    COMPILE,
    FAST_ATTENTION,
    HostFacts,
    Refusal,
    Request,
    UserAttention,
    UserSetup,
    in_the_way,
    resolve,
    uses_ranks_outright,
)
from blockstride.core.runtime.optimization import PARALLEL, SPLIT_CALLS, OptimizationConfig

STEP_CACHE = {CACHE: Request("Auto Cache", OptimizationConfig(AutoCache, None))}
BLOCK_CACHE = {CACHE: Request("DBCache", OptimizationConfig(BlockCache, None))}
KERNEL = {BACKEND: Request("Attention Backend", OptimizationConfig(Backend, None))}
OUR_COMPILE = {COMPILE: Request("Compile Blocks", OptimizationConfig(Compilation, "ours"))}
RANKS = {PARALLEL: Request("Parallel Config")}
SUBJECTS = CACHE, PARALLEL, SPLIT_CALLS, CHUNKS, BACKEND, FAST_ATTENTION
USER_COMPILE = CompileSettings("eager")
COMPILED_HOST = HostFacts(convertible_compile=lambda: USER_COMPILE)
COMPILED_SETUP = UserSetup(is_compiled=lambda: True)


def never_asked():
    raise AssertionError("A costly fact was looked up, though nothing depends on it.")


def giving_way(setup, requests=None, facts=None):
    """Return each subject that gives way, with what it gives way to."""
    decision = resolve(requests or {}, facts or HostFacts())
    obstacles = {subject: in_the_way(subject, setup, decision) for subject in SUBJECTS}
    return {subject: obstacle for subject, obstacle in obstacles.items() if obstacle}


def test_requests_run_in_their_order_and_accelerate_leaves_their_subjects_alone():
    decision = resolve(KERNEL | RANKS | STEP_CACHE, HostFacts())
    assert list(decision.optimizations) == [BACKEND, CACHE, CHUNKS]
    assert decision.grants_ranks
    assert decision.refusals == {}
    assert decision.left_to_others == {
        BACKEND: "Attention Backend",
        PARALLEL: "Parallel Config",
        CACHE: "Auto Cache",
    }


@pytest.mark.parametrize("cache", [STEP_CACHE, BLOCK_CACHE])
def test_the_hosts_cache_overrules_any_of_ours(cache):
    decision = resolve(cache, HostFacts(host_cache="EasyCache"))
    assert list(decision.optimizations) == [CHUNKS]
    assert decision.refusals == {CACHE: Refusal.HOST_CACHE}
    assert decision.left_to_others == {CACHE: "EasyCache"}


def test_another_forecaster_overrules_a_step_cache_but_not_a_block_cache():
    facts = HostFacts(other_forecaster="the first expert")
    assert resolve(STEP_CACHE, facts).refusals == {CACHE: Refusal.OTHER_FORECASTER}
    assert CACHE in resolve(BLOCK_CACHE, facts).optimizations
    assert resolve({}, facts).left_to_others == {CACHE: "the first expert"}


def test_the_hosts_split_leaves_only_a_step_cache_and_a_backend():
    facts = HostFacts(host_split="CFG Split")
    decision = resolve(STEP_CACHE | KERNEL | OUR_COMPILE | RANKS, facts)
    assert list(decision.optimizations) == [CACHE, BACKEND]
    assert not decision.grants_ranks
    assert decision.refusals == {COMPILE: Refusal.HOST_SPLIT, PARALLEL: Refusal.HOST_SPLIT}
    assert resolve({}, facts).left_to_others.keys() == {PARALLEL, FAST_ATTENTION, BACKEND}


@pytest.mark.parametrize("requests", [BLOCK_CACHE, KERNEL, RANKS])
def test_a_request_that_reaches_into_the_model_turns_the_users_compile_into_ours(requests):
    decision = resolve(requests, COMPILED_HOST)
    assert decision.converted_compile == USER_COMPILE
    assert decision.optimizations[COMPILE] == OptimizationConfig(Compilation, USER_COMPILE)
    assert COMPILE not in decision.left_to_others
    assert giving_way(COMPILED_SETUP, requests, COMPILED_HOST) == {}


def test_our_compile_keeps_its_own_settings_over_the_users():
    decision = resolve(OUR_COMPILE, COMPILED_HOST)
    assert decision.converted_compile == USER_COMPILE
    assert decision.optimizations[COMPILE].settings == "ours"


@pytest.mark.parametrize("requests", [{}, STEP_CACHE, BLOCK_CACHE])
def test_all_but_the_cache_gives_way_to_a_compile_that_stays(requests):
    expected = {subject: "torch.compile" for subject in SUBJECTS if subject != CACHE}
    assert giving_way(COMPILED_SETUP, requests) == expected


def test_in_some_hosts_any_request_overrules_the_users_compile():
    facts = HostFacts(convertible_compile=lambda: USER_COMPILE, any_request_overrules_compile=True)
    assert COMPILE in resolve(STEP_CACHE, facts).optimizations
    assert COMPILE not in resolve({}, facts).optimizations
    unconvertible = HostFacts(any_request_overrules_compile=True)
    assert giving_way(COMPILED_SETUP, STEP_CACHE, unconvertible) == {}


def test_accelerate_tries_no_kernel_that_would_be_inside_a_graph():
    facts = HostFacts(compiler_of_attention="enable_compile")
    assert resolve(OUR_COMPILE, facts).left_to_others[BACKEND] == "enable_compile"
    assert resolve(OUR_COMPILE | KERNEL, facts).left_to_others[BACKEND] == "Attention Backend"
    assert BACKEND not in resolve({}, facts).left_to_others
    assert BACKEND not in resolve(OUR_COMPILE, HostFacts()).left_to_others


def test_the_hosts_compiler_allows_whole_calls_and_only_hooks_overrule_it():
    setup = UserSetup(host_compiler=lambda: "its compiler")
    assert giving_way(setup).keys() == {SPLIT_CALLS, CHUNKS, BACKEND, FAST_ATTENTION}
    assert giving_way(setup, KERNEL | STEP_CACHE) == giving_way(setup)
    assert giving_way(setup, BLOCK_CACHE) == {}


def test_another_cache_and_an_allocation_each_stop_only_their_own_subject():
    setup = UserSetup(other_cache=lambda: "TeaCache", weight_allocation=lambda: "DisTorch")
    assert giving_way(setup) == {CACHE: "TeaCache", PARALLEL: "DisTorch"}


def test_the_users_attention_stops_sparse_attention_unless_that_uses_the_same_kernel():
    sage = UserSetup(attention=lambda: UserAttention("sage"))
    assert giving_way(sage) == {BACKEND: "sage", FAST_ATTENTION: "sage"}
    sdpa = UserSetup(attention=lambda: UserAttention("sdpa", suits_sparse=True))
    assert giving_way(sdpa) == {BACKEND: "sdpa"}


def test_started_ranks_are_used_outright_unless_they_would_undo_the_users_compile():
    no_requests = resolve({}, HostFacts())
    assert not uses_ranks_outright(UserSetup(), no_requests, are_started=False)
    assert uses_ranks_outright(UserSetup(), no_requests, are_started=True)
    assert not uses_ranks_outright(COMPILED_SETUP, no_requests, are_started=True)
    assert uses_ranks_outright(COMPILED_SETUP, resolve(RANKS, HostFacts()), are_started=False)


@pytest.mark.parametrize("requests", [{}, STEP_CACHE])
def test_a_run_that_stays_outside_the_model_looks_up_no_fact_about_its_inside(requests):
    decision = resolve(requests, HostFacts(convertible_compile=never_asked))
    setup = UserSetup(is_compiled=never_asked, host_compiler=never_asked, attention=never_asked)
    assert in_the_way(CACHE, setup, decision) == ""
    assert not uses_ranks_outright(setup, decision, are_started=False)
