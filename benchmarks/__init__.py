"""`make bench`: compares Tinsmith's speed and memory with other libraries ("peers"), in one run on the same work."""

import os

# PEFT imports bitsandbytes, which on some CPUs fetches this kernel from the hub unless it is given a local path.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
