# Leaves the worker to train, and adds a sampler in front of vLLM, which gets a GPU of its own: see docs/vllm.md.
services:
  worker:
    environment:
      TINSMITH_ROLE: train

  # It keeps its own copy of the model on the CPU, only to check vLLM against it.
  sampler:
    extends: {file: compose.yaml, service: worker}
    environment:
      TINSMITH_ROLE: sample
      TINSMITH_DEVICE: cpu
      TINSMITH_DTYPE: bfloat16
      TINSMITH_VLLM_URL: http://vllm:8000
      TINSMITH_VLLM_FOLDER: /cache
      TINSMITH_VLLM_FALLBACK: none
      VLLM_API_KEY: ${VLLM_API_KEY:?set it in deploy/.env}
    volumes: !override [/tmp, "sampler-cache:/cache"]
    networks: [default, vllm]

  # Its key does not guard all routes, so it publishes no port and shares a network with the sampler alone.
  vllm:
    image: vllm/vllm-openai:v0.32.0
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8000
      - --dtype=bfloat16
      - --logprobs-mode=processed_logprobs
      - --generation-config=vllm
      - --enable-prompt-tokens-details
      - --max-logprobs=256
      - --max-num-seqs=256
      - --enable-lora
      - --max-loras=8
      - --max-lora-rank=64
      - --lora-target-modules
      - q_proj
      - k_proj
      - v_proj
      - o_proj
      - gate_proj
      - up_proj
      - down_proj
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?set it in deploy/.env}
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: "1"
      VLLM_NO_USAGE_STATS: "1"
      DO_NOT_TRACK: "1"
      VLLM_HOST_IP: 127.0.0.1
      GLOO_SOCKET_IFNAME: lo
      HF_HOME: /cache/huggingface
      HF_TOKEN:
      # The image has no user with the sampler's id, which it needs to read the adapters.
      HOME: /cache
      USER: vllm
    user: "10001:10001"
    volumes: ["sampler-cache:/cache"]
    networks: [vllm]
    shm_size: 2g
    restart: unless-stopped
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${VLLM_GPU:-1}"]
              capabilities: [gpu]

networks:
  vllm:

volumes:
  sampler-cache:
