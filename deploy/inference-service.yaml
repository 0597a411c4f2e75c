apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
  annotations:
    # A plain Deployment, without Knative. Older KServe calls it RawDeployment.
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    # The runtime's --shutdown_grace, and time for the engine to stop. A ServingRuntime cannot set this.
    terminationGracePeriodSeconds: 45
    model:
      runtime: tailrace
      modelFormat:
        name: huggingface
      protocolVersion: v2
      storageUri: hf://HuggingFaceTB/SmolLM2-360M-Instruct
