"""Drafts change how many passes a reply takes, and nothing else."""

import random
from collections import namedtuple

import numpy as np
import pytest

import racelens as rl
from racelens.engine import batches, decoding, jobs, limits, shared
from racelens.engine.drafts import Drafter
from racelens.engine.requests import Options, Reply, Request
from tests import reference
from tests.test_engine import random_requests
from tests.tiny import FAMILIES

Pass = namedtuple("Pass", ["session", "n_tokens"])


@pytest.fixture
def passes(monkeypatch):
    """The session and the number of tokens of each pass through the shared path."""
    made, extend = [], shared.SharedSession.extend

    def watched(self, rows, tokens, *args, **kwargs):
        made.append(Pass(self, sum(map(len, tokens))))
        return extend(self, rows, tokens, *args, **kwargs)

    monkeypatch.setattr(shared.SharedSession, "extend", watched)
    return made


def foresee(monkeypatch, texts, share_wrong, seed=0):
    """A random model is hard to guess, so give the drafter the true texts, with some tokens spoilt."""
    rng = random.Random(seed)

    def guess(self, text, most):
        whole = rng.choice([whole for whole in texts if whole[: len(text)] == tuple(text)])
        true = (*whole[len(text) :], *[0] * max(most, 0))[: max(most, 0)]
        return tuple(5 if rng.random() < share_wrong else token for token in true)

    monkeypatch.setattr(Drafter, "guess", guess)


@pytest.mark.parametrize("seed", range(16))
def test_partly_right_drafts_give_the_plain_paths_replies_and_scores(tiny, seed, monkeypatch):
    model, rng = tiny(FAMILIES[seed % len(FAMILIES)]), random.Random(seed)
    endings = [None, lambda text: len(text) > 12]
    then = Options(((8,), (9, 10)), lead=(11,))
    requests = [
        request._replace(
            reply=Reply(rng.randint(1, 16), rng.choice([0, 0.3]), rng.randrange(3), rng.choice(endings), then)
        )
        for request in random_requests(seed)[0][:3] * 3
    ]
    with monkeypatch.context() as patch:
        patch.setattr(batches, "shares_work", lambda model: False)
        first = jobs.run(model, requests)
        stop = max((outcome.reply for outcome in first), key=len)[-1]
        monkeypatch.setattr(model.network.generation_config, "eos_token_id", [0, stop])
        plain = jobs.run(model, requests)
    texts = [request.tokens + outcome.reply for request, outcome in zip(requests, first, strict=True)]
    foresee(monkeypatch, texts, 0.25, seed)

    for ours, theirs in zip(jobs.run(model, requests), plain, strict=True):
        assert ours.reply == theirs.reply
        flat = [np.concatenate([*one.options, one.reply_logprobs, *one.then]) for one in (ours, theirs)]
        np.testing.assert_allclose(*flat, atol=5e-4)


def test_right_drafts_save_passes(model, passes, monkeypatch):
    prompt, length = (5, 6, 7), 1 + (1 + 2) + (1 + 5) + (1 + 8) + (1 + 8)
    expected = tuple(reference.greedy(model, list(prompt), length))
    assert len(expected) == length
    foresee(monkeypatch, [prompt + expected], share_wrong=0)
    batches.shares_work(model)
    passes.clear()
    assert jobs.run(model, [Request(prompt, reply=Reply(length))])[0].reply == expected
    assert len(passes) == 5


def test_wrong_drafts_leave_their_room_to_later_tokens(model, passes, monkeypatch):
    monkeypatch.setattr(Drafter, "guess", lambda self, text, most: (5,) * most)
    [outcome] = jobs.run(model, [Request((5, 6, 7), reply=Reply(40))])
    assert list(outcome.reply) == reference.greedy(model, [5, 6, 7], 40)
    assert passes[-1].session._trees[0].n_slots <= 3 + 40
    assert sum(one.n_tokens for one in passes[-30:]) <= 2 * 30  # and shrink to one token


def test_a_pass_with_drafts_keeps_to_its_free_tokens(model, passes, monkeypatch):
    prompts = [(5 + i,) for i in range(10)]
    foresee(monkeypatch, [(*p, *reference.greedy(model, list(p), 20)) for p in prompts], share_wrong=0)
    jobs.run(model, [Request(prompt, reply=Reply(20)) for prompt in prompts])
    assert 20 < max(one.n_tokens for one in passes) <= limits.CPU.free_tokens


@pytest.mark.parametrize("source", ["prompt", "reply"])
def test_a_reply_that_repeats_earlier_text_takes_few_passes(model, passes, monkeypatch, source):
    """The model is made to count from 10 to 19, over and over."""

    def count_on(session, states, index, temperatures, draws):
        ends = session.lengths[0] - len(index) + 1 + np.arange(len(index))
        return (10 + ends % 10).tolist(), [0.0] * len(index)

    batches.shares_work(model)
    passes.clear()
    monkeypatch.setattr(decoding, "_choose", count_on)
    prompt, length = (tuple(range(10, 20)), 10) if source == "prompt" else ((5,) * 10, 40)
    [outcome] = jobs.run(model, [Request(prompt, reply=Reply(length))])
    assert outcome.reply == tuple(range(10, 20)) * (length // 10)
    assert len(passes) <= length // 2


def test_a_users_hook_sees_no_guessed_token(model):
    seen = []
    with model.bridge.hooks([("blocks.0.hook_out", lambda x, hook: seen.append(x.shape[1]))]):
        rl.generate(model, "a a a a a a", max_new_tokens=5)
    assert seen == list(range(seen[0], seen[0] + 5))


def test_a_guess_follows_the_longest_known_ending_and_stops_at_the_unknown():
    drafter = Drafter()
    drafter.learn([1, 2, 3, 4])
    drafter.learn([9, 2, 7])
    assert drafter.guess([1, 2], most=5) == (3, 4)
    assert drafter.guess([8, 2], most=5) == (7,)
    assert drafter.guess([1, 2], most=1) == (3,)
    assert drafter.guess([8], most=5) == ()
