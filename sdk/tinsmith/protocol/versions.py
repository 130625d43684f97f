"""Which weights drew each token of a sample, as the API carries that: in spans of consecutive tokens."""

from collections.abc import Iterable
from itertools import groupby

from ..v1.sampling_pb2 import VersionSpan


def pack_versions(versions: Iterable[str]) -> list[VersionSpan]:
    return [VersionSpan(weight_version=version, tokens=len(list(own))) for version, own in groupby(versions)]


def unpack_versions(spans: Iterable[VersionSpan]) -> list[str]:
    return [version for span in spans for version in [span.weight_version] * span.tokens]
