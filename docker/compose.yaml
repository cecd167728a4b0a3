# One server in a confidential VM. See docs/docker.md.
#   VLLM_CC_MODE=require MODEL_DIR=/models/llama VLLM_API_KEY=... \
#     docker compose -f docker/compose.yaml up --build
name: vllm-cc

services:
  vllm:
    image: vllm-cc:local
    build: ..
    command:
      - /model
      - --served-model-name=${MODEL_NAME:-model}
      - --tensor-parallel-size=${GPUS:-1}
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?set it to the key that clients must send}
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_OFFLINE: "1"
      VLLM_CC_MODE: ${VLLM_CC_MODE:-auto}
    ports:
      # Plain HTTP must not leave the VM. Put a proxy that ends TLS in front, inside it.
      - 127.0.0.1:8000:8000
    volumes:
      - type: bind
        source: ${MODEL_DIR:?set it to the absolute path of the model's folder}
        target: /model
        read_only: true
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

    user: "2000:0"
    working_dir: /home/vllm
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Compiled kernels are code, so they stay in the VM's encrypted memory, and must be loadable.
    tmpfs:
      - /home/vllm:exec,uid=2000,gid=0,mode=0700
      - /tmp:exec,mode=1777
    shm_size: 16gb
    # A core dump would hold prompts.
    ulimits:
      core: 0

    healthcheck:
      test: [CMD, vllm-cc-healthcheck]
      interval: 30s
      timeout: 60s
      retries: 3
      start_period: 30m
    init: true
    restart: unless-stopped
    # Docker's own 10 s would kill workers while they release the GPU.
    stop_grace_period: 1m
