"""The `IPKernelApp` through which ipykernel's public functions find the running kernel."""

import os
import tempfile
import uuid
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from jupyter_client.connect import write_connection_file


class KernelApplication(IPKernelApp):
    """It is never initialized or started: the service owns the sockets and the main loop."""

    kernel: Any
    _kernel_id: uuid.UUID | None = None

    @property
    def connection_file(self) -> str:
        """Written on access, because few sessions need it and each takeover changes it."""
        self._kernel_id = self._kernel_id or uuid.uuid4()
        directory = os.path.join(tempfile.gettempdir(), ".jupyter")
        os.makedirs(directory, exist_ok=True)
        path, _ = write_connection_file(
            os.path.join(directory, f"kernel-{self._kernel_id}.json"),
            ip=self.kernel.shell_stream.get_socket_path().removesuffix("-1"),
            key=self.kernel.session.signing_key,
            transport="ipc",
            shell_port=1,
            iopub_port=2,
            stdin_port=3,
            control_port=4,
            hb_port=5,
        )
        return str(path)

    @connection_file.setter
    def connection_file(self, _path: str) -> None:
        """Ignores the assignment: the server chooses the connection."""
