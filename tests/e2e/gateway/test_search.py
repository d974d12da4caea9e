"""Public embedding and reranking models through the gateway, against sentence-transformers."""

from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from tests.gateway.clients import calling, client_of, post
from tests.gateway.public_models import EMBEDDER, RERANKER, write_adapter

pytestmark = pytest.mark.release

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "  Zürich, 東京 and 🙂\n",
    "",
    "Berlin is well known for its museums. " * 90,
    *(f"{'very ' * count}short" for count in range(8)),
]


def uploaded(cluster, model):
    """The tests' sandbox trusts only their own certificate, so it cannot reach the Hub."""
    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return {"uri": cluster.upload(Path(folder), model)}


def test_embeddings_equal_sentence_transformers_also_across_an_update(cluster):
    client, expected, uris = client_of(cluster.state), [], []
    cluster.kubectl.apply(cluster.base("minilm", source=uploaded(cluster, EMBEDDER)))
    for seed in (1, 2):
        folder = write_adapter(EMBEDDER, cluster.folder / f"minilm-{seed}", seed)
        if seed == 2:
            # As a trainer does. It says 512 tokens, and the model's own 256 still hold.
            AutoTokenizer.from_pretrained(EMBEDDER).save_pretrained(folder)
        model = SentenceTransformer(EMBEDDER)
        model.load_adapter(str(folder))
        expected.append(model.encode(TEXTS))
        uris.append(cluster.upload(folder, folder.name))

    def embed(**more):
        answer = client.embeddings.create(model="search", input=TEXTS, **more)
        rows = [each.embedding for each in answer.data]
        return answer.revision, tuple(np.allclose(rows, each, atol=1e-5) for each in expected)

    old = cluster.serve("search", uris[0], base="minilm")["status"]["serving"]
    assert embed(encoding_format="float", dimensions=384) == (old, (True, False))
    with pytest.raises(openai.BadRequestError, match="has 384 dimensions"):
        embed(dimensions=64)
    with calling(embed, pause=0.3) as calls:
        new = cluster.serve("search", uris[1], base="minilm")["status"]["serving"]
        calls.await_more((new, (False, True)))

    assert calls.failures == []
    assert set(calls.answers) == {(old, (True, False)), (new, (False, True))}


def test_a_ranking_equals_the_cross_encoders(cluster):
    cluster.kubectl.apply(cluster.base("marco", source=uploaded(cluster, RERANKER)))
    folder = write_adapter(RERANKER, cluster.folder / "marco-1", 1)
    model = CrossEncoder(RERANKER)
    bare = model.predict([(QUERY, each) for each in TEXTS])
    model.load_adapter(str(folder))
    expected = model.rank(QUERY, TEXTS, top_k=10)
    cluster.serve("ranker", cluster.upload(folder, folder.name), base="marco", mode="Runtime")

    asked = {"model": "ranker", "query": QUERY, "documents": TEXTS, "top_n": 10}
    results = post(client_of(cluster.state), "/rerank", **asked)["results"]

    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    scores = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)
    assert not np.allclose(scores, np.sort(bare)[::-1][:10], atol=1e-3)
    assert results[0]["document"] == {"text": TEXTS[results[0]["index"]]}
