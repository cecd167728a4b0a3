# One attested server in a dstack VM, behind the pacer. It has not run on CC hardware.
# docs/deploying.md says what to fill in. dstack measures this file, so it names the image by
# digest, and takes nothing but the API key from outside.
x-locked: &locked
  image: my-model@sha256:IMAGE_DIGEST
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: {core: 0}
  init: true

services:
  pacer:
    <<: *locked
    # The key is made inside the VM, and only its certificate is shared with vLLM.
    entrypoint:
      - sh
      - -c
      - >-
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365
        -subj /CN=llm.example -addext subjectAltName=DNS:llm.example
        -keyout /tmp/key.pem -out /shared/cert.pem
        && exec vllm-cc pace --upstream=unix:/shared/vllm.sock --listen=:8443
        --metrics-listen=:9100 --tls-cert=/shared/cert.pem --tls-key=/tmp/key.pem
    ports: ["8443:8443"]
    volumes: ["shared:/shared"]
    tmpfs: [/tmp]
    healthcheck:
      test: [CMD, test, -s, /shared/cert.pem]
      interval: 2s
    restart: unless-stopped
    stop_grace_period: 70s

  vllm:
    <<: *locked
    depends_on:
      pacer: {condition: service_healthy}
    command:
      - /model
      - --served-model-name=model
      - --uds=/shared/vllm.sock
      - --cc-mode=require
      - --cc-cache=/opt/vllm-cc/cache.bundle
      - --cc-attest
      - --cc-attest-tls-cert=/shared/cert.pem
      - --shutdown-timeout=30
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?give it as an encrypted variable}
      HOME: /home/vllm
      HF_HUB_OFFLINE: "1"
      VLLM_HOST_IP: 127.0.0.1
    network_mode: none
    volumes: ["shared:/shared", "/var/run/dstack.sock:/var/run/dstack.sock"]
    tmpfs: ["/home/vllm:exec", "/tmp:exec"]
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      test: [CMD, curl, -fsS, --unix-socket, /shared/vllm.sock, "http://localhost/health"]
      start_period: 30m
    restart: unless-stopped
    # --shutdown-timeout, and 40 s for the engine to release the GPU.
    stop_grace_period: 70s

volumes:
  shared:
    driver_opts: {type: tmpfs, device: tmpfs}
