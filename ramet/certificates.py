"""The certificate with which the control plane serves TLS. A renewed one is taken up without a restart."""

import ssl
from contextlib import suppress
from pathlib import Path

import structlog

from ramet.config import Settings
from ramet.errors import SetupError

log = structlog.get_logger()


class _Certificate:
    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self._files = {"RAMET_TLS_CERT_FILE": cert_file, "RAMET_TLS_KEY_FILE": key_file}
        self._seen = self._versions()
        self.context = self._load()

    def _versions(self) -> list[tuple[int, ...]]:
        versions: list[tuple[int, ...]] = []
        for path in self._files.values():
            with suppress(OSError):
                status = path.stat()
                versions.append((status.st_ino, status.st_size, status.st_ctime_ns))
        return versions

    def _load(self) -> ssl.SSLContext:
        for setting, path in self._files.items():
            try:
                path.open("rb").close()
            except OSError as error:
                raise SetupError(f"Cannot read {setting}, {path}: {error.strerror}.") from None
        cert_file, key_file = self._files.values()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            # Without a password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            mismatch = getattr(error, "reason", None) == "KEY_VALUES_MISMATCH"
            raise SetupError(
                f"The key in {key_file} is not that of the certificate in {cert_file}."
                if mismatch
                else f"{cert_file} must hold a PEM certificate chain, and {key_file} its PEM key with no passphrase."
            ) from None
        return context

    def choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """Called in every handshake. Halfway through a renewal the files do not match, and the old pair serves on."""
        if (versions := self._versions()) != self._seen:
            self._seen = versions
            try:
                self.context = self._load()
                log.info("serving a renewed certificate")
            except SetupError as error:
                log.warning("the certificate's files have changed, but the old one stays in use", cause=str(error))
        connection.context = self.context


def server_context(settings: Settings) -> ssl.SSLContext | None:
    """None if Ramet itself serves no TLS."""
    cert_file, key_file = settings.tls_cert_file, settings.tls_key_file
    if cert_file is None and key_file is None:
        return None
    if cert_file is None or key_file is None or settings.domain is None:
        raise SetupError("TLS needs all three of RAMET_DOMAIN, RAMET_TLS_CERT_FILE and RAMET_TLS_KEY_FILE.")
    certificate = _Certificate(cert_file.expanduser(), key_file.expanduser())
    certificate.context.sni_callback = certificate.choose
    return certificate.context
