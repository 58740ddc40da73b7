"""OpenAI's list of models, which a gateway has whatever its model is for."""

import time

from fastapi import FastAPI, Response

from kvrelay.gateway.base import BaseGateway
from kvrelay.gateway.http.encoding import Json, json_response


def add_model_routes(app: FastAPI, gateway: BaseGateway) -> None:
    started = int(time.time())

    def described() -> Json:
        return {
            "id": gateway.model_name,
            "object": "model",
            "created": started,
            "owned_by": "kvrelay",
            "max_model_len": gateway.context,  # vLLM's name, which clients know
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [described()]})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        """Any name stands for the one model that is loaded."""
        return json_response(described())
