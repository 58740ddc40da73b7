"""A gateway that does what a test scripts, for faults that a real cluster rarely shows."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc as rpc


class ScriptedGateway(rpc.InferenceServiceServicer):
    """Sends `thoughts` and `texts`, and ends as "summary", "hang", "silence" or a status."""

    def __init__(self):
        self.address = None
        self.texts = ["one", " two"]
        self.thoughts = []
        self.ending = "summary"
        self.workers = []
        self.requests = []
        self.ended = threading.Event()

    def Generate(self, request, context):
        self.requests.append(request)
        ending, ended = self.ending, threading.Event()
        context.add_callback(ended.set)
        context.add_callback(self.ended.set)
        for thought in self.thoughts:
            yield pb.GenerateResponse(delta=pb.Delta(reasoning=thought, token_ids=[9]))
        for token, text in enumerate(self.texts):
            yield pb.GenerateResponse(delta=pb.Delta(text=text, token_ids=[token]))
        if ending == "summary":
            yield pb.GenerateResponse(summary=pb.Summary(finish_reason=pb.FINISH_REASON_STOP))
        elif ending == "hang":
            ended.wait()
        elif ending != "silence":
            context.set_trailing_metadata([("kvrelay-origin", "server")])
            context.abort(ending, "the cause")

    def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(model="scripted", accepts_images=True)

    def GetClusterStatus(self, request, context):
        return pb.GetClusterStatusResponse(workers=self.workers)


@pytest.fixture
def scripted():
    gateway = ScriptedGateway()
    server = grpc.server(
        ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", 2**20)]
    )
    rpc.add_InferenceServiceServicer_to_server(gateway, server)
    gateway.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield gateway
    server.stop(0).wait()


@pytest.fixture
def dead_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
