import pytest

from triton_lora.router.version.calls import Endpoint, endpoint_of


@pytest.mark.parametrize(
    ("flags", "host", "port"),
    [
        ("--model-repository /models --log-verbose=1", "127.0.0.1", 8000),
        ("--http-port 9000 --http-address=10.0.0.5", "10.0.0.5", 9000),
        ("--http-address=ipv6:::", "::1", 8000),
        ("--allow-http=false --allow-http=TRUE", "127.0.0.1", 8000),
    ],
)
def test_the_address_follows_tritons_flags(flags, host, port):
    assert endpoint_of(flags.split()) == Endpoint(host, port, {})


def test_only_the_key_that_inference_needs_is_sent():
    flags = ["--http-restricted-api=logging:a=1", "--http-restricted-api=trace,inference:b=2=:"]

    assert endpoint_of(flags).headers == {"b": "2=:"}


def test_a_server_without_http_is_told_what_to_set():
    with pytest.raises(RuntimeError, match="--allow-http=true"):
        endpoint_of(["--allow-http", "0"])


@pytest.mark.parametrize(
    ("pattern", "forwarded"),
    [("", []), ("X-.*", ["x-tenant"]), ("(?-i)X-.*", []), ("(?-i)x-.*", ["x-tenant"])],
)
def test_forwarded_headers_are_told_from_fields(pattern, forwarded):
    endpoint = endpoint_of([f"--grpc-header-forward-pattern={pattern}"])

    assert list(filter(endpoint.forwards, ["x-tenant", "stop"])) == forwarded
