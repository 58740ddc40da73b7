"""Tiny embedders and rerankers: their folders, their bundles, their references and two servers."""

import functools
from dataclasses import dataclass

import pytest
from filelock import FileLock

from tests.support.cluster import PATIENT, Cluster, Service

HTTP = (*PATIENT, "--http-port", 0)


@dataclass(frozen=True)
class RunningServer:
    """`address` is for gRPC. `url` is for HTTP, and has no path."""

    gateway: Service

    @property
    def address(self):
        return self.gateway.address

    @property
    def url(self):
        return f"http://127.0.0.1:{self.gateway.http_port}"


@pytest.fixture(scope="session")
def encoder_of(scratch):
    """The folder of one of `TINY_ENCODERS`."""
    from tests.support.tiny_encoders import write_tiny_encoder

    def encoder_of(name):
        folder = scratch / f"tiny-encoder-{name}"
        with FileLock(scratch / "models.lock"):
            if not folder.exists():
                write_tiny_encoder(name, scratch / f"draft-{name}").rename(folder)
        return folder

    return encoder_of


@pytest.fixture(scope="session")
def reference_of(encoder_of):
    """The model as sentence-transformers loads it."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    from tests.support.tiny_encoders import EMBEDDERS

    @functools.cache
    def reference_of(name):
        load = SentenceTransformer if name in EMBEDDERS else CrossEncoder
        return load(str(encoder_of(name)), device="cpu", local_files_only=True)

    return reference_of


@pytest.fixture(scope="session")
def runner_of(encoder_of, exported):
    """An `Embedder` or a `Reranker`, as the model is."""
    from kvrelay.runner import Embedder, Reranker
    from tests.support.tiny_encoders import EMBEDDERS

    @functools.cache
    def runner_of(name, backend="executorch"):
        load = Embedder if name in EMBEDDERS else Reranker
        return load(exported(encoder_of(name), backend).path, threads=1)

    return runner_of


@pytest.fixture(scope="session")
def embedder_bundle(encoder_of, exported):
    """A BERT that takes 256 tokens, and gives 64 normalized values."""
    return exported(encoder_of("bert")).path


@pytest.fixture(scope="session")
def reranker_bundle(encoder_of, exported):
    """A BERT that takes 256 tokens, and whose scores are logits."""
    return exported(encoder_of("bert_reranker")).path


@pytest.fixture(scope="session")
def embedder_cluster(embedder_bundle, tmp_path_factory):
    """One worker of each role, behind a gateway."""
    with Cluster(embedder_bundle, tmp_path_factory.mktemp("embedder")) as cluster:
        yield cluster.start(prefill=1, decode=1, gateway_flags=HTTP)


@pytest.fixture(scope="session")
def embedder_server(embedder_cluster):
    return RunningServer(embedder_cluster.gateway)


@pytest.fixture(scope="session")
def reranker_server(reranker_bundle, tmp_path_factory):
    """`kvrelay serve`, which is told nothing about the kind of model."""
    serve = Service("serve", "serve", reranker_bundle, tmp_path_factory.mktemp("reranker"), HTTP)
    try:
        yield RunningServer(serve.wait_ready())
    finally:
        serve.close()
