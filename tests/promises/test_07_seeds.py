"""Each sample of a seeded request has its own stream, and the request repeats under any load, to the bit."""

import tinsmith
from tests.support.engines import tokens
from tests.support.services import batch, train


def draw(sampler, count, seed):
    return sampler.sample(tokens(10), count, tinsmith.SamplingParams(max_tokens=24, seed=seed, stop=[]))


def drawn(future):
    return [(*sequence.tokens, *sequence.logprobs) for sequence in future.result().sequences]


def test_samples_differ_and_do_not_depend_on_their_siblings(client, model):
    sampler = client.create_sampling_client(base_model=model)
    eight = drawn(draw(sampler, 8, seed=5))
    assert len(set(eight)) == 8
    assert drawn(draw(sampler, 3, seed=5)) == eight[:3]
    for seed in (6, -5, None):
        assert not set(drawn(draw(sampler, 8, seed))) & set(eight)
    assert drawn(draw(sampler, 1, None)) != drawn(draw(sampler, 1, None))


def test_a_seeded_request_repeats_under_load(new_run):
    sampler = train(new_run(), [0]).save_weights_and_get_sampling_client()
    alone = drawn(draw(sampler, 8, seed=5))
    rival = train(new_run(rank=16, seed=1), [1])
    samplers = [sampler, rival.save_weights_and_get_sampling_client()]
    load, repeats = [], []
    for turn in range(6):
        load.append(rival.forward_backward(batch(turn, size=30), "cross_entropy"))
        load += [each.sample(tokens(10 + 9 * turn), 20, tinsmith.SamplingParams(max_tokens=30)) for each in samplers]
        repeats.append(draw(sampler, 8, seed=5))
    assert [drawn(future) for future in repeats] == [alone] * 6
    assert all(future.result() for future in load)
