"""No query parameter is ignored."""

from starlette.requests import Request

from fastvideo_cli.server.errors import ApiError, invalid


async def check_query(request: Request) -> None:
    """Refuse a parameter that the route does not declare, or that is given twice."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            message = f"{name[:100]!a} is not a query parameter of this route. It takes {', '.join(known) or 'none'}."
            raise ApiError(400, "unknown_parameter", message, name[:100])
        if len(request.query_params.getlist(name)) > 1:
            raise invalid(f"{name} is given twice.", name)
