"""What clients send to a language model, and what the router needs of its server."""

from triton_lora.identity.signature import Signature, TensorSpec

# Every token passes through one, and Triton drops responses when a thread falls far behind.
HTTP_THREADS = 32


def _one(name: str, datatype: str, optional: bool | None = True) -> TensorSpec:
    return TensorSpec(name=name, datatype=datatype, dims=[1], optional=optional)


# Named and shaped as in NVIDIA's ensemble, so that its clients work.
TEXT_SIGNATURE = Signature(
    inputs=[
        _one("text_input", "STRING", optional=None),
        _one("max_tokens", "INT32", optional=None),
        _one("stream", "BOOL"),
        _one("temperature", "FP32"),
        _one("top_k", "INT32"),
        _one("top_p", "FP32"),
        _one("repetition_penalty", "FP32"),
        _one("presence_penalty", "FP32"),
        _one("frequency_penalty", "FP32"),
        _one("seed", "UINT64"),
        TensorSpec(name="stop_words", datatype="STRING", dims=[-1], optional=True),
        _one("add_special_tokens", "BOOL"),
        _one("return_log_probs", "BOOL"),
    ],
    outputs=[
        _one("text_output", "STRING", optional=None),
        _one("finish_reason", "STRING", optional=None),
        _one("cum_log_probs", "FP32", optional=None),
    ],
    max_batch_size=1,
)
