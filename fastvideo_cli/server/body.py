"""A request's body as fields: a form, as the `openai` package sends, or a JSON object."""

from starlette.datastructures import UploadFile
from starlette.requests import Request

from fastvideo_cli.server.errors import ApiError, invalid
from fastvideo_cli.server.fields import UPLOAD_FIELDS, Value
from fastvideo_cli.server.options import MAX_UPLOADS
from fastvideo_cli.settings.documents import MIB, Pairs, decode, json_tree

FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
MAX_FIELDS = 500
MAX_JSON_BYTES = MIB


async def read_fields(request: Request) -> list[tuple[str, Value]]:
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type == "application/json":
        return _json_fields(await request.body())
    if content_type not in FORMS:
        raise ApiError(415, "unsupported_media_type", "Send the fields as multipart/form-data or application/json.")
    async with request.form(max_files=MAX_UPLOADS, max_fields=MAX_FIELDS) as form:
        return [(name, await _form_value(value)) for name, value in form.multi_items()]


async def _form_value(value: UploadFile | str) -> Value:
    """Browsers send every line break that was typed as CRLF."""
    return await value.read() if isinstance(value, UploadFile) else value.replace("\r\n", "\n")


def _json_fields(body: bytes) -> list[tuple[str, Value]]:
    """A null counts as left out."""
    if len(body) > MAX_JSON_BYTES:
        raise ApiError(413, "request_too_large", f"A JSON body may have {MAX_JSON_BYTES // MIB} MiB at most.")
    pairs = json_tree(decode(body, "The body"), "The body")
    if not isinstance(pairs, Pairs):
        raise invalid('The body must be one JSON object, like {"prompt": "a fox", "seed": 1}.')
    fields: list[tuple[str, Value]] = []
    for name, value, _ in pairs:
        if value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str):  # as numbers are, too
                hint = "an uploaded file" if name in UPLOAD_FIELDS else "text or a number"
                raise invalid(f"{name[:100]!a} must be {hint}.")
            fields.append((name, item))
    return fields
