"""A proxy on loopback in front of an S3 server, which records requests and injects faults."""

import contextlib
import dataclasses
import http.client
import http.server
import select
import socket
import threading
import urllib.parse

ERRORS = dict(throttle=(503, "SlowDown"), error=(500, "InternalError"), unsupported=(501, "NotImplemented"))
ERRORS["deny"] = (403, "AccessDenied")
# Without an answer, "timeout" waits for the client to give up, "reset" closes the connection, and "lose" does
# that after the server has done the work.
FAULTS = ["throttle", "error", "timeout", "reset", "truncate", "lose"]
ACCEPTED = b'<CompleteMultipartUploadResult><ETag>"1"</ETag></CompleteMultipartUploadResult>'


@dataclasses.dataclass
class Request:
    method: str
    key: str  # Without the bucket.
    query: str
    headers: dict  # With names in lower case.
    received: int = 0  # The size of the answer's body.
    is_done: bool = False

    def commits(self):
        return self.method == "POST" and self.key.endswith("manifest.json") and "uploadId" in self.query


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(self.upstream):
            super().handle()

    def log_message(self, *arguments):
        pass

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code, **headers):
        body = f"<Error><Code>{code}</Code><Message>From the proxy.</Message></Error>".encode()
        self.answer(status, headers | {"Content-Length": len(body)}, body)

    def relay(self):
        url = urllib.parse.urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(
            self.command, urllib.parse.unquote(url.path[1:].partition("/")[2]), url.query, headers
        )
        body = self.rfile.read(size := int(headers.get("content-length", 0)))
        self.server.requests.append(request)
        fault = self.server.fault(request) if len(body) == size else "reset"
        self.close_connection = fault in ("timeout", "reset", "truncate", "lose")
        if fault in ERRORS:
            return self.refuse(*ERRORS[fault])
        if fault == "redirect":
            return self.refuse(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-north-1"})
        if fault == "timeout":
            select.select([self.connection], [], [])
        if fault in ("timeout", "reset"):
            return None

        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        body = response.read()
        request.received, request.is_done = len(body), True
        status = response.status
        headers = {
            name.lower(): value for name, value in response.getheaders() if name != "Transfer-Encoding"
        }
        if fault == "accept" and status == 412:  # As a server that ignores conditions would.
            status, headers, body = 200, dict(etag='"1"'), ACCEPTED if self.command == "POST" else b""
        if self.command != "HEAD":
            headers["content-length"] = len(body)
        if fault == "truncate":
            body = body[: len(body) // 2]
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault != "lose":
            self.answer(status, headers, body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


class Proxy(http.server.ThreadingHTTPServer):
    """`fault` is called with each request, on its own thread, and may wait. It returns a fault, or None."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream_port = upstream_port
        self.requests = []
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def hold(self, is_held):
        """Delays matching requests until the second event is set. The first is set when one arrives."""
        has_arrived, may_go = threading.Event(), threading.Event()

        def fault(request):
            if is_held(request):
                has_arrived.set()
                may_go.wait()

        self.fault = fault
        return has_arrived, may_go

    def fail_shard_requests(self, count):
        """Answers the next `count` of them with an error."""
        left = iter(range(count))
        self.fault = lambda request: (
            "error" if "shard-" in request.key and next(left, None) is not None else None
        )

    def close(self):
        self.shutdown()
        self.server_close()
