"""What the SDK is told about routes that are not there."""

from fastapi import APIRouter, Request

from stemloop.serving.openai_errors import Problem


def unsupported_routes(cause: str) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/api/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def refuse(rest: str, request: Request) -> None:
        # Not 501: the SDK retries any 5xx for minutes.
        raise Problem(404, f"{request.method} /api/v1/{rest[:200]}: {cause}")

    return router
