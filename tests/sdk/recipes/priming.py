"""A start for RL, to which a random model gives too little to find."""

from tests.support.services import ADAM


def prime(service, replies):
    """A checkpoint that writes these. It trains the unembedding, without which the tiny model is sure of no token."""
    with service.client() as client:
        trainer = client.create_lora_training_client(service.model, rank=8, seed=0, train_unembed=True)
        for _ in range(30):
            trainer.forward_backward([reply.datum(weights=reply.mask) for reply in replies], "cross_entropy")
            trainer.optim_step(ADAM)
        return trainer.save_state("primed").result().path
