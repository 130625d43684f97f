"""Large, immutable values: in a folder for embedded mode, in S3 for a cluster."""

from .base import INLINE_BYTES, Blobs, Content, DamagedBlobError, Payload

__all__ = ["INLINE_BYTES", "Blobs", "Content", "DamagedBlobError", "Payload"]
