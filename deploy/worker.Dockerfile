# `tinsmith worker`, for an NVIDIA GPU or a CPU. Build it from the root of a checkout.
# torch's wheels bring the CUDA libraries and the host brings the driver, so the base needs neither.
FROM python:3.11-slim-trixie

# Triton's launchers and the CPU kernels are compiled at run time. Debian drops old versions, so a pin would break.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home tinsmith \
    && install --directory --owner tinsmith --group tinsmith /cache

# Several gigabytes, in a layer that a change to the code leaves alone.
RUN --mount=type=bind,source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt torch

RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[worker,cuda]"

# Some Kubernetes device plugins mount the driver in /usr/local/nvidia and leave the loader's cache as it is.
ENV HF_HOME=/cache/huggingface \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    TRITON_CACHE_DIR=/cache/triton

# A number, because Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
WORKDIR /tmp
EXPOSE 8702
ENTRYPOINT ["tinsmith"]
CMD ["worker", "--host=0.0.0.0", "--health-port=8702"]
