"""A package index on loopback, and builders for the wheels and source archives that it serves."""

import base64
import hashlib
import io
import json
import re
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A PEP 517 backend that runs `build.py` and returns the prebuilt wheel in the same directory.
BACKEND = """
import glob, shutil
def build_wheel(output_directory, *args, **options):
    exec(open('build.py').read())
    [filename] = glob.glob('*.whl')
    shutil.copy(filename, output_directory)
    return filename
"""


def build_wheel(name, version, files=None, requires=()):
    """Returns the wheel's file name and content."""
    dist_info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}/__init__.py": f"__version__ = {version!r}",
        f"{dist_info}/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **(files or {}),
    }
    record_path = f"{dist_info}/RECORD"
    files[record_path] = "".join(f"{path},,\n" for path in [*files, record_path])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def build_sdist(name, version, build_script=""):
    """Returns the file name and content of a source archive that is built with `BACKEND`."""
    pyproject = b"[build-system]\nrequires = ['backend']\nbuild-backend = 'backend'\n"
    files = [
        ("pyproject.toml", pyproject),
        ("build.py", build_script.encode()),
        build_wheel(name, version),
    ]
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, data in files:
            member = tarfile.TarInfo(f"{name}-{version}/{path}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return f"{name}-{version}.tar.gz", content.getvalue()


class PackageIndex(ThreadingHTTPServer):
    """Serves the simple API in `page_format`, `html` or `json`, and records each requested path.

    `/simple/` lists the projects, and `/links/` lists all files. An unknown path gets
    `missing_status`. If `credentials` is `user:password`, a request without them gets 401.
    """

    def __init__(self, page_format, files, missing_status=404, credentials=None):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.page_format, self.files, self.requests = page_format, dict(files), []
        self.missing_status = missing_status
        self.authorization = (
            credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        )
        self.url = f"http://127.0.0.1:{self.server_port}/simple/"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def build_response(self, path):
        """Returns the media type and the body, which is `None` for an unknown path."""
        if path == "/simple/":
            names = {filename.partition("-")[0] for filename in self.files}
            return "text/html", "".join(f'<a href="{name}/">{name}</a>' for name in names).encode()
        if path == "/links/":
            links = (f'<a href="../files/{name}">{name}</a>' for name in self.files)
            return "text/html", "".join(links).encode()
        if match := re.fullmatch("/simple/(.+)/", path):
            return self.build_project_page(match[1])
        return "application/zip", self.files.get(path.removeprefix("/files/"))

    def build_project_page(self, project):
        links = [
            (name, f"../../files/{name}", hashlib.sha256(content).hexdigest())
            for name, content in self.files.items()
            if name.startswith(f"{project}-")
        ]
        if not links:
            return None, None
        if self.page_format == "html":
            anchors = (f'<a href="{url}#sha256={digest}">{name}</a>' for name, url, digest in links)
            return "text/html", "".join(anchors).encode()
        files = [{"filename": n, "url": url, "hashes": {"sha256": h}} for n, url, h in links]
        page = {"meta": {"api-version": "1.0"}, "name": project, "files": files}
        return "application/vnd.pypi.simple.v1+json", json.dumps(page).encode()


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.authorization not in (None, self.headers["Authorization"]):
            return self.send_error(401)
        media_type, body = self.server.build_response(self.path)
        if body is None:
            return self.send_error(self.server.missing_status)
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
