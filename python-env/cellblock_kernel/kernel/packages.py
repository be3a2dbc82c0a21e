"""Makes new packages importable at once, and detects when one replaces an imported version."""

import importlib
import importlib.metadata
import os
import site
import sys
import sysconfig


class PackageWatcher:
    def __init__(self) -> None:
        self._site_packages = sysconfig.get_path("purelib")
        self._mtime_ns = os.stat(self._site_packages).st_mtime_ns
        self._entries = set(os.listdir(self._site_packages))
        # A removed package stays listed, since its modules stay imported.
        self._versions = _parse_versions(self._entries)
        # The imported version of each package that now has a different version on disk.
        self._stale_versions: dict[str, str] = {}

    def list_replaced(self) -> list[str]:
        """Returns the packages whose version would change with a restart."""
        self.list_newly_replaced()
        return sorted(self._stale_versions)

    def list_newly_replaced(self) -> list[str]:
        """Returns the packages replaced since the last call. It usually costs one `stat`."""
        try:
            mtime_ns = os.stat(self._site_packages).st_mtime_ns
            if mtime_ns == self._mtime_ns:
                return []
            entries = set(os.listdir(self._site_packages))
        except OSError:
            return []  # The cell removed its virtualenv; the next `import` reports that.
        added, self._entries, self._mtime_ns = entries - self._entries, entries, mtime_ns
        importlib.invalidate_caches()
        for name in sorted(entry for entry in added if entry.endswith(".pth")):
            site.addpackage(self._site_packages, name, None)

        replaced = []
        for name, version in _parse_versions(added).items():
            imported_version = self._stale_versions.pop(name, self._versions.get(name, version))
            self._versions[name] = version
            if imported_version != version and self._is_other_version_imported(name, version):
                self._stale_versions[name] = imported_version
                replaced.append(name)
        return sorted(replaced)

    def _is_other_version_imported(self, name: str, version: str) -> bool:
        record = os.path.join(self._site_packages, f"{name}-{version}.dist-info")
        files = importlib.metadata.Distribution.at(record).files or ()
        imported = {file.parts[0].partition(".")[0] for file in files} & sys.modules.keys()
        # A cell often installs a package and then imports it for the first time.
        members = [getattr(sys.modules[module], "__dict__", {}) for module in imported]
        return bool(members) and all(each.get("__version__") != version for each in members)


def forget_missing_path_entries() -> None:
    """Lets `import` search a `sys.path` directory that was created after its first lookup."""
    cache = sys.path_importer_cache
    for entry in [entry for entry, finder in cache.items() if finder is None]:
        del cache[entry]


def _parse_versions(entries: set[str]) -> dict[str, str]:
    records = (name for name in entries if name.endswith(".dist-info"))
    parts = (record.removesuffix(".dist-info").rpartition("-") for record in records)
    return {name: version for name, _, version in parts}
