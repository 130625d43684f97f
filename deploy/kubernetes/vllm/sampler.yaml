# vLLM gets the pod's GPU. The worker keeps its own copy of the model on the CPU, only to check vLLM against it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-sampler
spec:
  template:
    spec:
      initContainers:
        # As a sidecar, it is restarted by itself, and stops only after the worker has drained.
        - name: vllm
          restartPolicy: Always
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            # Its key does not guard all routes, so nothing outside the pod may reach it.
            - --host=127.0.0.1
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
          env:
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            - {name: GLOO_SOCKET_IFNAME, value: lo}
            - {name: HF_HOME, value: /cache/huggingface}
            # The image has no user with the pod's id.
            - {name: HOME, value: /cache}
            - {name: USER, value: vllm}
          envFrom:
            - secretRef: {name: tinsmith-vllm}
            - secretRef: {name: tinsmith-hub, optional: true}
          resources:
            requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: vllm-tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      containers:
        - name: worker
          args:
            - worker
            - --model=Qwen/Qwen3-8B
            - --device=cpu
            - --dtype=bfloat16
            # The service takes its longest sample from this. It is the model's whole context.
            - --kv-cache-tokens=40960
            - --vllm-url=http://127.0.0.1:8000
            - --vllm-fallback=none
            - --host=0.0.0.0
            - --health-port=8702
          env:
            - {name: TINSMITH_VLLM_FOLDER, value: /cache}
          envFrom:
            - configMapRef: {name: tinsmith}
            - secretRef: {name: tinsmith-backends}
            - secretRef: {name: tinsmith-vllm}
            - secretRef: {name: tinsmith-hub, optional: true}
          resources:
            requests: {nvidia.com/gpu: null}
            limits: {nvidia.com/gpu: null}
      volumes:
        - {name: vllm-tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
