"""The probe's tokens. On random ones a trained model is far from what it knows, and magnifies rounding errors."""

from typing import Any

import numpy as np

PROSE = """\
The village stood where two rivers met, and for most of the year the only way to reach it was by a narrow road that \
followed the water. In the spring, when the snow melted in the hills, the road was often closed for a week at a \
time. People learned to keep enough flour and oil in the house, and the children looked forward to the days without \
school. There was one shop, which also served as the post office, and one workshop, where an old man made buckets, \
lamps and kettles out of sheets of tin. He had learned the trade from his mother, who had learned it from hers. Each \
morning he opened the doors, lit the stove and laid out his tools in the same order. First he drew the shape on the \
metal, then he cut it out, and then he bent it slowly over a wooden block until the edges came together. Visitors \
sometimes asked him why he did not use a machine. He told them that he had tried one, and that it was very good at \
making the same mistake a hundred times. When a piece was finished, he filled it with water and left it on a dry \
board overnight. If the board was still dry in the morning, he put the piece in the window and wrote the price on a \
small card. If it was not, he found the hole and started again. Over the years he taught eleven young people to do \
the same, and most of them moved to the city, where they now repair roofs, build kitchens and send him a letter \
every winter."""


def passages(tokenizer: Any, vocab_size: int, count: int, length: int, seed: int) -> np.ndarray:
    """`[count, length]` tokens, from different places in the prose. Without a tokenizer that fits, they are random."""
    random = np.random.default_rng(seed)
    tokens = np.array(tokenizer.encode(PROSE, verbose=False) if tokenizer else [], dtype=np.int64)
    if len(tokens) < count * length or tokens.max() >= vocab_size or tokenizer.unk_token_id in tokens[1:]:
        return random.integers(vocab_size, size=(count, length))
    starts = length * random.choice(len(tokens) // length, count, replace=False)
    chosen: np.ndarray = tokens[starts[:, None] + np.arange(length)]
    if tokens[0] == tokenizer.bos_token_id:  # Some models, such as Gemma, are lost without it.
        chosen[:, 0] = tokens[0]
    return chosen
