"""The names of the files in this backend's artifacts."""

# An engine's files are ENGINE_FOLDER and tokenizer.json. For llmapi they are CHECKPOINT_FOLDER and
# the code of NVIDIA's model. A packed adapter has the last two.
ENGINE_FOLDER = "engine"
CHECKPOINT_FOLDER = "checkpoint"
LORA_WEIGHTS_FILE = "model.lora_weights.npy"
LORA_CONFIG_FILE = "model.lora_config.npy"
