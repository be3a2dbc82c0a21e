"""Session methods that stream files to and from the workspace."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

from ._errors import APIError, TransportError
from ._handle import SessionHandle
from ._modes import invoke_callback, operation
from ._options import LocalPath
from ._paths import build_file_route
from ._responses import FileInfo, Link

CHUNK_SIZE = 1 << 20

Progress: TypeAlias = Callable[[int, int | None], object]
"""Called with the number of bytes transferred and the total, which is None if unknown."""


class Files(SessionHandle):
    @operation
    async def upload(
        self,
        source: LocalPath | IO[bytes],
        path: str | None = None,
        *,
        on_progress: Progress | None = None,
    ) -> FileInfo:
        """Uploads a file atomically to `path`, which defaults to the file name of `source`."""
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                return await self._upload_stream(file, path or Path(source).name, on_progress)
        if path is None or not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise TypeError(
                "source must be a local path, or a binary file together with path; "
                "use write_file for text or bytes"
            )
        return await self._upload_stream(source, path, on_progress)

    @operation
    async def upload_folder(self, source: LocalPath, path: str | None = None) -> list[FileInfo]:
        """Uploads the files under the directory `source` one at a time, skipping symlinks."""
        root, uploaded = Path(source).resolve(), []
        for directory, _, names in await self._transport.io.offload(_walk_directory, root):
            for local_path in (Path(directory, name) for name in sorted(names)):
                if local_path.is_file() and not local_path.is_symlink():
                    remote_path = PurePosixPath(
                        path or root.name, *local_path.relative_to(root).parts
                    )
                    with local_path.open("rb") as file:
                        uploaded.append(await self._upload_stream(file, str(remote_path), None))
        return uploaded

    @operation
    async def write_file(self, path: str, content: str | bytes) -> FileInfo:
        """Writes bytes, or text as UTF-8, to `path`, and creates its parent directories."""
        data = content.encode() if isinstance(content, str) else content
        return await self._upload_stream(io.BytesIO(data), path, None)

    @operation
    async def write_files(self, files: Mapping[str, str | bytes]) -> list[FileInfo]:
        """Writes up to 256 files in one request. None is visible until all have arrived."""
        for path in files:
            if re.search(r'["\\\x00-\x1f]', path):
                raise ValueError(
                    f"a multipart form cannot encode the path {path!r}: use write_file"
                )
        form = [("file", entry) for entry in files.items()]
        response = await self._call("POST", "/files", files=form, idempotent=True)
        return [FileInfo.from_json(entry) for entry in response["files"]]

    @operation
    async def download(
        self, path: str, target: LocalPath | None = None, *, on_progress: Progress | None = None
    ) -> Path:
        """Downloads a file, or a directory as a zip archive, and returns the local path.

        `target` is a file path or an existing directory, and defaults to the working directory. The
        local file is replaced atomically.
        """
        route, local_path = build_file_route(path), Path(target or ".")
        if local_path.is_dir():
            local_path /= Path(path).name
        return await self._download_to_path(route, local_path, on_progress)

    @operation
    async def download_workspace(
        self, target: LocalPath, *, on_progress: Progress | None = None
    ) -> Path:
        """Downloads the whole workspace as a zip archive."""
        return await self._download_to_path("/archive", Path(target), on_progress)

    @operation
    async def read_file(self, path: str) -> bytes:
        buffer = io.BytesIO()
        await self._download_stream(build_file_route(path), buffer, None)
        return buffer.getvalue()

    @operation
    async def list_files(self, folder: str | None = None) -> list[FileInfo]:
        """Lists the files in the workspace, or in the directory `folder`, recursively."""
        path = await self._build_path("/files")
        entries = await self._transport.fetch_all_pages(path, "files", folder=folder)
        return [FileInfo.from_json(entry) for entry in entries]

    @operation
    async def delete_file(self, path: str) -> None:
        """Deletes a file, or a directory and its contents."""
        await self._call("DELETE", build_file_route(path), is_deletion=True)

    @operation
    async def create_link(self, path: str, *, expires_in_s: float | None = None) -> Link:
        """Creates a signed URL that downloads `path` without a token until it expires."""
        body = {"path": path, "expires_in_s": expires_in_s}
        link = await self._call("POST", "/links", body=body, idempotent=True)
        return Link.from_json({**link, "url": self.url + link["url"]})

    async def _upload_stream(
        self, file: IO[bytes], path: str, on_progress: Progress | None
    ) -> FileInfo:
        route = await self._build_path(build_file_route(path))
        transport, start_offset, total_bytes = self._transport, None, None
        if file.seekable():
            start_offset = file.tell()
            total_bytes = file.seek(0, os.SEEK_END) - start_offset

        async def iter_chunks() -> AsyncGenerator[bytes, None]:
            sent_bytes = 0
            while chunk := await transport.io.offload(file.read, CHUNK_SIZE):
                if total_bytes is not None and sent_bytes + len(chunk) > total_bytes:
                    break
                yield chunk
                sent_bytes += len(chunk)
                await invoke_callback(on_progress, sent_bytes, total_bytes)
            if total_bytes is not None and (chunk or sent_bytes != total_bytes):
                raise OSError(
                    f"{path} changed size during the upload, expected {total_bytes} bytes"
                )

        headers = {} if total_bytes is None else {"content-length": str(total_bytes)}
        retry_state = transport.create_retry_state()
        while True:
            if start_offset is not None:
                file.seek(start_offset)
            try:
                async with (
                    contextlib.aclosing(iter_chunks()) as body,
                    transport.open_response(
                        "PUT", route, headers=headers, content=transport.io.wrap_body(body)
                    ) as response,
                ):
                    await transport.io.read(response)
                    return FileInfo.from_json(response.json())
            except (APIError, TransportError) as error:
                if start_offset is None:
                    raise
                await retry_state.sleep_or_raise(error, idempotent=True)

    async def _download_to_path(
        self, route: str, target: Path, on_progress: Progress | None
    ) -> Path:
        if target.exists() and not target.is_file():
            raise FileExistsError(f"{target} exists and is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".cellblock-{os.urandom(8).hex()}")
        try:
            with temporary_path.open("xb") as file:
                await self._download_stream(route, file, on_progress)
            return temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)

    async def _download_stream(
        self, route: str, file: IO[bytes], on_progress: Progress | None
    ) -> None:
        """Resumes a broken download with a range request, or restarts it if the ETag changed."""
        path, transport = await self._build_path(route), self._transport
        retry_state, etag, total_bytes, max_offset = transport.create_retry_state(), None, None, 0
        while True:
            headers = {"accept-encoding": "identity"}
            if etag is not None and total_bytes is not None and 0 < file.tell() < total_bytes:
                headers |= {"range": f"bytes={file.tell()}-", "if-range": etag}
            try:
                async with transport.open_response("GET", path, headers=headers) as response:
                    if response.status_code != 206:
                        file.truncate(file.seek(0))
                        etag = response.headers.get("etag")
                        length = response.headers.get("content-length")
                        total_bytes = None if length is None else int(length)
                    async for chunk in transport.io.iter_chunks(response):
                        file.write(chunk)
                        await invoke_callback(on_progress, file.tell(), total_bytes)
                    return
            except (APIError, TransportError) as error:
                if file.tell() > max_offset:
                    max_offset, retry_state.failure_count = file.tell(), 0
                await retry_state.sleep_or_raise(error, idempotent=True)


def _walk_directory(root: Path) -> list[Any]:
    def raise_error(error: OSError) -> None:
        raise error

    return sorted(os.walk(root, onerror=raise_error))
