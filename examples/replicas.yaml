# tailrace replicas --config examples/replicas.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
port: 8000
max_batch_size: 32
autoscaling_config:
  min_replicas: 1
  max_replicas: 2
