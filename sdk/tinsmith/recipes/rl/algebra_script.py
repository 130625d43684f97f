"""Compares the pairs of formulas that come on standard input, by math-verify. `algebra` runs it as a script."""

import json
import logging
import os
import re
import signal
import sys

# The limit is on processor time, so that a busy machine gives the same rewards as an idle one.
SECONDS = 3
BYTES = 512 * 2**20


def _serve() -> None:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    logging.disable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # math-verify's unit removal would read 2t and 2ab as 2, so it is off. So is its plain-expression parser, which
    # calls eval.
    latex = [LatexExtractionConfig(normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True))]
    # sympy imports much of itself on first use, which should not count against a reply.
    verify(parse("$x^2$", latex, parsing_timeout=0), parse("$2x$", latex, parsing_timeout=0), timeout_seconds=0)
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        if sys.platform != "win32":
            # The signal has no handler, so it ends the process even inside one long multiplication.
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
        said, expected = (
            parse(f"$${text}$$", latex, extraction_mode="first_match", parsing_timeout=0) for text in json.loads(line)
        )
        # With math-verify's default six places 0.0000001 would equal 0, and with its default precision 2^{-99} would
        # equal 2^{-98}.
        places = max([6, *map(len, re.findall(r"(?<=\.)\d{1,12}", line))])
        verdict = verify(expected, said, places, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=0)
        print(verdict, flush=True)


if __name__ == "__main__":
    _serve()
