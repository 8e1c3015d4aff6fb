"""The status page, as one document. It holds no data: its script asks /admin/overview."""

import base64
import functools
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse, Response


def page_response(*, authorized: bool) -> Response:
    """A browser cannot add a bearer token to a link, so the refusal is a page that asks for it."""
    page, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
    if authorized:
        return HTMLResponse(page, 200, headers)
    return HTMLResponse(page, 401, headers | {"WWW-Authenticate": "Bearer"})


@functools.cache
def _assemble() -> tuple[str, str]:
    """Returns the page with its style and script inlined, and a policy that allows only those."""
    folder = resources.files(__package__)
    page = (folder / "page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, names in (("style", ["page.css"]), ("script", ["charts.js", "page.js"])):
        text = "".join((folder / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return page, "; ".join(policy)
