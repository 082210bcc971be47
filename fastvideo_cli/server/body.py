"""A request's body as fields: a form, as the `openai` package sends, or a JSON object."""

import base64
import re
from collections.abc import Iterator

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request

from fastvideo_cli.server.errors import ApiError, invalid
from fastvideo_cli.server.fields import UPLOAD_FIELDS, Value
from fastvideo_cli.server.options import MAX_BODY_BYTES, MAX_UPLOADS
from fastvideo_cli.settings.documents import MIB, Pairs, decode, json_tree

FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
MAX_FIELDS = 500
MAX_JSON_BYTES = MIB  # apart from data: URLs, since a tree of small values takes many times its text's memory
DATA_URL_IN_JSON = re.compile(rb'"data:[^"]*"', re.IGNORECASE)
DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
URL_KEYS = ("", "[]", "[image_url]", "[image_url][url]", "[][image_url]")  # what may follow an upload's name


async def read_fields(request: Request) -> list[tuple[str, Value]]:
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type == "application/json":
        fields = await run_in_threadpool(_json_fields, await request.body())
    elif content_type in FORMS:
        async with request.form(max_files=MAX_UPLOADS, max_fields=MAX_FIELDS, max_part_size=MAX_BODY_BYTES) as form:
            fields = [(name, await _form_value(value)) for name, value in form.multi_items()]
    else:
        raise ApiError(415, "unsupported_media_type", "Send the fields as multipart/form-data or application/json.")
    return await run_in_threadpool(_decode_uploads, fields)


async def _form_value(value: UploadFile | str) -> Value:
    """Browsers send every line break that was typed as CRLF."""
    return await value.read() if isinstance(value, UploadFile) else value.replace("\r\n", "\n")


def _json_fields(body: bytes) -> list[tuple[str, Value]]:
    if len(DATA_URL_IN_JSON.sub(b"", body, count=MAX_UPLOADS)) > MAX_JSON_BYTES:
        message = f"A JSON body may have {MAX_JSON_BYTES // MIB} MiB at most, beside {MAX_UPLOADS} data: URLs."
        raise ApiError(413, "request_too_large", message)
    pairs = json_tree(decode(body, "The body"), "The body")
    if not isinstance(pairs, Pairs):
        raise invalid('The body must be one JSON object, like {"prompt": "a fox", "seed": 1}.')
    return [field for name, value, _ in pairs for field in _as_form_fields(name, value)]


def _as_form_fields(name: str, value: object) -> Iterator[tuple[str, Value]]:
    """Yield the fields that a form has for this JSON value, such as `input_reference[image_url]`. A null has none."""
    if value is None:
        return
    field, keys = _split_name(name)
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):  # as numbers are, too
            yield name, item
        elif item and isinstance(item, Pairs) and field in UPLOAD_FIELDS and keys in URL_KEYS:
            for key, inner, _ in item:
                yield from _as_form_fields(f"{name}[{key}]", inner)
        else:
            hint = "an uploaded file or a data: URL" if field in UPLOAD_FIELDS else "text or a number"
            raise invalid(f"{name[:100]!a} must be {hint}.")


def _decode_uploads(fields: list[tuple[str, Value]]) -> list[tuple[str, Value]]:
    """Return the fields with each upload's data: URL as the file that it holds."""
    decoded: list[tuple[str, Value]] = []
    for name, value in fields:
        field, keys = _split_name(name)
        if field in UPLOAD_FIELDS and keys in URL_KEYS and isinstance(value, str) and value[:5].lower() == "data:":
            decoded.append((field, _file_in(value, field)))
        else:
            decoded.append((name, value))
    if sum(isinstance(value, bytes) for _, value in decoded) > MAX_UPLOADS:
        raise invalid(f"A request may have {MAX_UPLOADS} uploads at most.")
    return decoded


def _split_name(name: str) -> tuple[str, str]:
    field = name.partition("[")[0]
    return field, name.removeprefix(field)


def _file_in(url: str, field: str) -> bytes:
    """Return a data: URL's bytes. As in browsers, the base64 may be wrapped in lines, and may lack its padding."""
    header = DATA_URL_HEADER.match(url)
    if header is None:
        raise invalid(f"{field} needs a data: URL in base64, which begins like data:image/png;base64,", field)
    try:
        text = url[header.end() :].encode("ascii").translate(None, delete=b" \t\r\n")
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise invalid(f"The data: URL of {field} is not valid base64.", field) from None
