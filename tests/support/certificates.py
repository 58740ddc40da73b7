"""A throwaway certificate authority, with its files in a folder."""

from pathlib import Path

import trustme

from kvrelay.rpc.settings import Tls


class Authority:
    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._ca = trustme.CA()
        self.path = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.path)

    def issue(self, name="kvrelay"):
        """Mutual TLS settings with a certificate for `name`."""
        leaf = self._ca.issue_cert(name)
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return Tls(cert, key, self.path)
