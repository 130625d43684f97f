"""The trainer repeats the distribution that each token was drawn from."""

from dataclasses import replace
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import torch

from tests.support.draws import datum_of, sampled_distribution
from tests.support.engines import oracle_for, random_run, run, sample_job, tiny_engine, tokens
from tests.support.models import VOCAB
from tests.support.oracle import relative_error
from tinsmith.protocol.draws import ANY, Allowance, pack_bits, unpack_draws
from tinsmith_worker.engine import Datum, EngineError, SampleJob, SamplingOptions, TrainJob
from tinsmith_worker.engine.lora.routes import Route
from tinsmith_worker.engine.model.operators import Operators
from tinsmith_worker.engine.model.softmax import Chunk, LocalSoftmax
from tinsmith_worker.engine.sampling import recorder
from tinsmith_worker.engine.sampling.draw import Picks
from tinsmith_worker.engine.sampling.recorder import Draw, Recorder
from tinsmith_worker.engine.sampling.sequence import Results, Sample
from tinsmith_worker.engine.training.drawn_targets import DrawnTargets

PROMPT = tokens(9)
BIAS = {int(PROMPT[0]): 3.0, 7: -100.0, 9: 4.5}
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"temperature": 1.7, "top_k": 90, "top_p": 0.8, "min_p": 0.2},
    {"repetition_penalty": 0.6, "logit_bias": BIAS},
    {"repetition_penalty": 1.3, "frequency_penalty": -0.9, "presence_penalty": 0.3, "logit_bias": BIAS, "top_p": 0.9},
]


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(logit_rows=16)


def draw_all(engine, lora_run, settings=SETTINGS):
    version = uuid4().hex  # The engine keeps cached prefixes by version, and outlives each test's weights.
    jobs = [sample_job(PROMPT, 2, lora_run, version, max_tokens=6, **own) for own in settings]
    run(engine, *jobs)
    return [(own, each) for own, job in zip(settings, jobs, strict=True) for each in job.future.result().completions]


def distributions(oracle, prompt, drawn, options):
    logits = oracle.model(input_ids=torch.tensor([[*prompt, *drawn[:-1]]])).logits[0, len(prompt) - 1 :]
    return torch.stack([sampled_distribution(row, prompt, drawn[:at], options) for at, row in enumerate(logits)])


def picked(rows, drawn):
    return rows[np.arange(len(drawn)), drawn]


@pytest.mark.slow
def test_a_mixed_batch_has_the_gradient_of_the_sampled_distributions(engine):
    """The KL and the supervised term read the model's own distribution, and the entropy the sampled one."""
    oracle, datums, entropies = oracle_for(lora_run := random_run(engine), "llama"), [], []
    for index, (options, completion) in enumerate(draw_all(engine, lora_run)):
        datum, rows = datum_of((PROMPT, completion), advantage=index - 6.5), slice(len(PROMPT) - 1, None)
        reference, taught = np.full((2, len(datum.tokens)), [[-5.0], [0.3]], np.float32)
        datums.append(Datum(datum.tokens, datum.inputs | {"ref_logprobs": reference, "cross_entropy_weights": taught}))
        drawn = distributions(oracle, PROMPT, completion.tokens, options)
        own = oracle.logprobs(datum.tokens, datum.inputs["target_tokens"])
        entropies.append(-(drawn.exp() * drawn.clamp(min=-1e9)).sum(-1))
        kl = (-5 - own[rows]).expm1() + 5 + own[rows]
        terms = -(index - 6.5) * picked(drawn, completion.tokens) - 0.2 * entropies[-1] + 0.1 * kl
        (terms.sum() - 0.3 * own.sum()).backward()
        np.testing.assert_allclose(completion.logprobs, own[rows].detach(), atol=1e-4)
    result = run(engine, TrainJob(lora_run, datums, "ppo", {"entropy_coeff": 0.2, "ref_kl_coeff": 0.1}))
    assert result.metrics["sampler_gap:max"] < 1e-4
    assert result.metrics["entropy:mean"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)
    assert relative_error(lora_run.state.gradient, oracle.flat("grad")) < 1e-4


@pytest.mark.parametrize("loss", ["importance_sampling", "gspo"])
def test_the_turns_of_one_datum_keep_their_own_settings_and_the_losss_temperature_is_for_the_rest(engine, loss):
    lora_run, prompt, turns = random_run(engine, seed=1), PROMPT, []
    for options in SETTINGS[1:]:
        turns.append((prompt, run(engine, sample_job(prompt, 1, lora_run, "turns", **options)).completions[0]))
        prompt = np.r_[prompt, turns[-1][1].tokens, tokens(2)]
    datum = datum_of(*turns)
    result = run(engine, TrainJob(lora_run, [datum], loss, {"temperature": 0.6}))
    assert result.metrics["sampler_gap:max"] < 1e-4
    others = oracle_for(lora_run, "llama").logprobs(datum.tokens, datum.inputs["target_tokens"], 0.6).detach()
    unsampled = datum.inputs["mask"] == 0
    np.testing.assert_allclose(result.logprobs[0][unsampled], others[unsampled], atol=1e-4)


def test_later_weights_are_held_to_the_tokens_that_were_allowed(engine):
    before, after = random_run(engine, seed=2), random_run(engine, seed=3, size=0.1)
    (options, completion), _ = draw_all(engine, before, [{"temperature": 0.8, "top_k": 4}])
    kept = distributions(oracle_for(before, "llama"), PROMPT, completion.tokens, options) > -torch.inf
    free = distributions(oracle_for(after, "llama"), PROMPT, completion.tokens, {"temperature": 0.8}).detach()
    assert not kept.gather(1, free.topk(4).indices).all()
    result = run(engine, TrainJob(after, [datum_of((PROMPT, completion))], "ppo", backward=False))
    expected = picked(free.masked_fill(~kept, -torch.inf).log_softmax(-1), completion.tokens)
    np.testing.assert_allclose(result.logprobs[0][-6:], expected, atol=1e-4)


def test_a_nucleus_without_room_is_known_by_its_floor_and_keeps_the_token_that_was_drawn(engine, monkeypatch):
    monkeypatch.setattr(recorder, "BURST", 0)
    lora_run = random_run(engine, seed=4)
    datums = [datum_of((PROMPT, each)) for _, each in draw_all(engine, lora_run, [*SETTINGS[2:5], SETTINGS[6]])]
    assert all((datum.draws[0].set_L == ANY).all() for datum in datums)
    stale = run(engine, TrainJob(random_run(engine, seed=5, size=0.1), datums, "ppo"))
    assert 0.1 < stale.metrics["sampler_gap:max"] < 50


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1, "temperature": 0.5}], ids=str)
def test_a_greedy_sample_trains_on_the_models_own_distribution(engine, options):
    oracle = oracle_for(lora_run := random_run(engine, seed=6), "llama")
    datum = datum_of((PROMPT, draw_all(engine, lora_run, [options])[0][1]))
    (-oracle.logprobs(datum.tokens, datum.inputs["target_tokens"])[-6:].sum()).backward()
    assert run(engine, TrainJob(lora_run, [datum], "ppo")).metrics["sampler_gap:max"] < 1e-4
    assert relative_error(lora_run.state.gradient, oracle.flat("grad")) < 1e-4


def test_a_reference_that_was_read_through_the_draws_is_refused(engine):
    lora_run = random_run(engine, seed=7)
    datums = [datum_of((PROMPT, each)) for _, each in draw_all(engine, lora_run, [{"temperature": 0.6}] * 2)]

    def with_reference_from(read, **config):
        found = run(engine, TrainJob(lora_run, read, "ppo", config, backward=False)).logprobs
        given = [Datum(d.tokens, d.inputs | {"ref_logprobs": own}) for d, own in zip(datums, found, strict=True)]
        return run(engine, TrainJob(lora_run, given, "ppo", config | {"ref_kl_coeff": 1})).metrics["ref_kl:mean"]

    bare = [Datum(d.tokens, {name: own for name, own in d.inputs.items() if name != "draws"}) for d in datums]
    assert with_reference_from(bare) < 1e-8 and with_reference_from(datums, temperature=0.6) < 1e-8
    with pytest.raises(EngineError, match="ref_logprobs are those of the distribution that was sampled"):
        with_reference_from(datums)


def test_nothing_is_recorded_for_the_models_own_distribution_or_unasked_and_the_tokens_stay_the_same(engine):
    recorded, unasked = (
        draw_all(engine, None, [own | {"record_draws": wanted} for own in SETTINGS]) for wanted in (True, False)
    )
    assert [each.drawn is not None for _, each in recorded] == [False] * 2 + [True] * 12
    assert not any(each.drawn for _, each in unasked)
    assert [each.tokens.tolist() for _, each in recorded] == [each.tokens.tolist() for _, each in unasked]


def test_damaged_draws_fail_their_own_job(engine):
    (_, completion), _ = draw_all(engine, None, [{"top_k": 3}])
    good = datum_of((PROMPT, completion))
    bad = Datum(good.tokens, good.inputs | {"draws": good.inputs["draws"][:-1]})
    engine.submit(failing := TrainJob(random_run(engine), [bad], "ppo"))
    assert run(engine, TrainJob(random_run(engine), [good], "ppo")).metrics["loss_tokens:sum"] == 6
    with pytest.raises(EngineError, match="cut short"):
        failing.future.result(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("vocab", "padding"), [(VOCAB, 0), (1003, 21), (40_001, 0)])
@pytest.mark.parametrize("burst", [16, 0], ids=["sets", "floors"])
@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "reference"])
def test_equal_logits_give_equal_bits(engine, monkeypatch, threads, vocab, padding, burst, kernels):
    """The sampler draws all settings in one batch on one thread, and the trainer reads other batches on three."""
    monkeypatch.setattr(recorder, "BURST", burst)
    operators = engine.model.operators if kernels else Operators()
    generator, steps = torch.Generator().manual_seed(vocab), 3
    jobs = [sample_job(PROMPT, max_tokens=steps, **own) for own in [*SETTINGS, {"temperature": 0}]]
    logits = 3 * torch.randn(steps, len(jobs) + 2, vocab + padding, generator=generator)
    jobs += [replace(job, constraint=object(), future=type(job.future)()) for job in (jobs[1], jobs[6])]
    samples = [Sample(job, Results.awaited_by(job)) for job in jobs]
    threads(1)
    for own_logits in logits:
        for sample in samples[-2:]:
            mask = pack_bits((torch.rand(-(-len(logits[0, 0]) // 32) * 32, generator=generator) < 0.4).numpy())
            sample.matcher = SimpleNamespace(mask=mask.tobytes(), advance=lambda _: None)
        logprobs = operators.softmaxes.log_softmax(own_logits)[:, :vocab]
        picks = Picks(own_logits.clone(), logprobs, samples, operators.softmaxes, operators.nucleus).read()
        for sample, token, logprob, _, draw in zip(samples, *picks[:4], strict=True):
            sample.expect(0)
            if draw:
                sample.record_draw(draw)
            sample.record(token, logprob, None, set(), None)
    threads(3)
    backend = SimpleNamespace(logits=lambda features, _: features.clone(), softmaxes=operators.softmaxes)
    for index, sample in enumerate(samples):
        sample.deliver()
        datum = datum_of((PROMPT, sample.job.future.result().completions[0]))
        drawn, found = DrawnTargets([datum], [len(datum.tokens)], 1.0), []
        for rows in (np.arange(steps), np.arange(1)):
            targets = rows + len(PROMPT) - 1
            chunk = Chunk(rows, rows, datum.inputs["target_tokens"][targets], 1.0, True, drawn.shaping(targets))
            found.append(softmax := LocalSoftmax(backend, logits[:, index], Route(0, steps, None), chunk))
            assert softmax.logprobs_N.tolist() == datum.inputs["logprobs"][targets].tolist(), sample.options
        assert found[0].entropy_N[0] == found[1].entropy_N[0]


def recorded(sets, vocab, **options):
    """The draws of a sample whose tokens are the first of these sets, as nuclei or, without options, as masks."""
    job = SampleJob(PROMPT, 1, SamplingOptions(len(sets), **options), constraint=None if options else object())
    own = Recorder(job, vocab)
    for bits in map(pack_bits, sets):
        own.add(Draw(vocab, -1.0, bits, -2.0) if options else Draw(vocab, -1.0), bits.tobytes())
    words = own.finish().draws
    assert len(words) <= sum(Allowance.of(1, len(sets), vocab, 0, bool(options), not options))
    return words, np.r_[PROMPT[1:], [flags.argmax() for flags in sets]]


def test_masks_that_repeat_or_differ_little_are_stored_once():
    random, vocab = np.random.default_rng(0), 151_936
    kinds = [random.random(vocab) < share for share in (0.9, 0.5, 1e-4, 1 - 1e-4)]
    masks = [kinds[step % 4] ^ (np.arange(vocab) == step % 50) for step in range(200)]
    words, targets = recorded(masks, vocab)
    [draws] = unpack_draws(words, targets)
    assert len(draws.bitmaps_BW) == 2 and words.nbytes < 3 * vocab // 8
    assert all((draws.allowed(step) == pack_bits(mask)).all() for step, mask in enumerate(masks))


def test_masks_beyond_the_room_are_refused_in_training():
    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match="more different masks than"):
        list(unpack_draws(*recorded([random.random(32_000) < 0.5 for _ in range(70)], 32_000)))


def test_large_nuclei_leave_room_for_the_small_ones():
    random, sizes = np.random.default_rng(0), [20_000, 3, 40, 1] * 100
    nuclei = [np.bincount(random.integers(65_536, size=size), minlength=65_536) > 0 for size in sizes]
    [draws] = unpack_draws(*recorded(nuclei, 65_536, top_p=0.9))
    assert (draws.set_L[::4] == ANY).any() and ((draws.set_L == ANY) == (draws.floor_L == -2)).all()
    assert all((draws.allowed(at) == pack_bits(own)).all() for at, own in enumerate(nuclei) if at % 4)


def test_no_damage_to_draws_gets_past_the_check_and_then_breaks_the_trainer(engine):
    (_, completion), _ = draw_all(engine, None, SETTINGS[-1:])
    good, random, refused = datum_of((PROMPT, completion)), np.random.default_rng(0), 0
    for place in range(len(good.inputs["draws"])):
        for value in (-1, 2**31 - 1, random.integers(300)):
            (words := good.inputs["draws"].copy())[place] = value
            try:
                drawn = DrawnTargets([Datum(good.tokens, good.inputs | {"draws": words})], [len(good.tokens)], 1.0)
            except EngineError:
                refused += 1
            else:
                drawn.shaping(np.arange(len(good.tokens))).apply(logits := torch.ones(len(good.tokens), VOCAB))
                assert picked(logits, good.inputs["target_tokens"]).isfinite().all()
    assert refused > 50
