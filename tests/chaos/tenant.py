"""A tenant's training loop. It handles no error and sets no timeout."""

import threading
import time
from collections import Counter

import numpy as np

import tinsmith
from tests.support.services import ADAM, PROBE, batch, probe, probe_sampler

STEPS = 20
SAMPLING = tinsmith.SamplingParams(max_tokens=12, seed=0, stop=[])


class Tenant(threading.Thread):
    """Trains run after run of twenty steps, until told to stop."""

    def __init__(self, client, model, seed, pause=0.0):
        super().__init__(daemon=True)
        self.client, self._model, self._seed, self._pause = client, model, seed, pause
        self.stopping, self.error, self.waiting = False, None, None
        self.steps, self.outcomes, self.used = 0, [], Counter()
        self._seen = []
        self.sent = Counter()
        """Operations, by run."""

    def run(self):
        try:
            while not self.stopping:
                self.outcomes.append(self.episode())
        except BaseException as error:
            self.error = error

    def episode(self):
        """Returns its batches' logprobs, its samples, and the logprobs of its samplers and weights at the end."""
        self._seen = []
        trainer, samplers = self.client.create_lora_training_client(self._model, rank=4, seed=self._seed), []
        for step in range(STEPS):
            self._step(trainer, step)
            if step % 4 == self._seed % 4:
                samplers.append(self._sample(trainer))
            if step == STEPS // 2:
                path = self._await(trainer.save_state("half")).path
                self.sent[trainer.model_id] += 1
                if self._seed % 2:
                    trainer = self.client.create_training_client_from_state_with_optimizer(path)
            self.steps += 1
            time.sleep(self._pause)
        self._seen += [*map(probe_sampler, samplers), probe(trainer)]
        self.sent[trainer.model_id] += 1
        self.used["prefill_tokens"] += len(samplers) * len(PROBE) + len(PROBE) - 1
        return np.concatenate(self._seen)

    def _step(self, trainer, step):
        seed = 100 * self._seed + step
        # Now and then a batch is too large for its row, and goes through S3.
        batches = [batch(seed), batch(seed + 50, 20, 200) if step % 7 == 3 else batch(seed + 50)]
        futures = []
        for data in batches:
            futures.append(trainer.forward_backward(data, "cross_entropy"))
            self.used["trained_tokens"] += sum(datum.model_input.length for datum in data)
            if self._seed < 2:  # The others send a whole step at once.
                self._await(futures[-1])
        update = trainer.optim_step(ADAM)
        self.sent[trainer.model_id] += 3
        for future, data in zip(futures, batches, strict=True):
            outputs = self._await(future).loss_fn_outputs
            assert len(outputs) == len(data)
            self._seen += [output["logprobs"].tolist() for output in outputs]
        assert (count := self._await(update).metrics["step:max"]) == step + 1, f"step {step + 1} counts as {count}"

    def _sample(self, trainer):
        sampler = trainer.save_weights_and_get_sampling_client()
        self.sent[trainer.model_id] += 1
        for future in [sampler.sample([1, 2, first], 2, SAMPLING) for first in range(3)]:
            sequences = self._await(future).sequences
            assert [len(sequence.tokens) for sequence in sequences] == [SAMPLING.max_tokens] * 2
            self._seen += [[*sequence.tokens, *sequence.logprobs] for sequence in sequences]
            self.used.update(prefill_tokens=3, sampled_tokens=2 * SAMPLING.max_tokens)
        return sampler

    def _await(self, future):
        self.waiting = future
        return future.result()
