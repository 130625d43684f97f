# Gives the worker one GPU. The host needs the NVIDIA Container Toolkit.
services:
  worker:
    environment:
      TINSMITH_DEVICE: cuda  # Named, so that a worker without its GPU stops and does not take the CPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]
