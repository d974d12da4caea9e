# Targets: operator, builder, tensorrt-builder and tensorrt-llm-builder.
ARG PYTHON_IMAGE=python:3.12-slim
# An engine loads only in the TensorRT that built it: take the same release as your Triton image.
# That must be 24.11 or later, since earlier ones have Python 3.10.
ARG TENSORRT_IMAGE=nvcr.io/nvidia/tensorrt:25.10-py3
# The very image that your Triton pods run, for the same reason.
ARG TENSORRT_LLM_IMAGE=nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY charts charts
COPY operator operator
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${TENSORRT_IMAGE} AS tensorrt-builder
COPY --from=wheel /wheel /wheel
# No pins: NVIDIA's stack chooses numpy and protobuf.
RUN pip install --no-cache-dir "$(echo /wheel/*.whl)[builder]"
USER 65532:65532
ENTRYPOINT ["triton-lora"]

FROM ${TENSORRT_LLM_IMAGE} AS tensorrt-llm-builder
COPY --from=wheel /wheel /wheel
COPY requirements-dev.txt /wheel/pins.txt
# An environment of its own, because TensorRT-LLM pins libraries that we need too. Its tools run as
# subprocesses in NVIDIA's environment, which stays as it is and first on PATH.
RUN python3 -m venv --without-pip /opt/triton-lora \
 && PIP_CONSTRAINT=/wheel/pins.txt python3 -m pip --python /opt/triton-lora/bin/python \
    install --no-cache-dir "$(echo /wheel/*.whl)[builder]" \
 && ln -s /opt/triton-lora/bin/triton-lora /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["triton-lora"]

FROM ${PYTHON_IMAGE} AS builder
COPY --from=wheel /wheel /wheel
COPY requirements-dev.txt /wheel/pins.txt
# Point this at PyTorch's CPU index to leave out several gigabytes of CUDA, which no export uses.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir -c /wheel/pins.txt "$(echo /wheel/*.whl)[export]"
USER 65532:65532
ENTRYPOINT ["triton-lora"]

FROM ${PYTHON_IMAGE} AS operator
COPY --from=wheel /wheel /wheel
COPY requirements-dev.txt /wheel/pins.txt
RUN pip install --no-cache-dir -c /wheel/pins.txt "$(echo /wheel/*.whl)[controller,gateway]"
USER 65532:65532
ENTRYPOINT ["triton-lora"]
CMD ["operator"]
