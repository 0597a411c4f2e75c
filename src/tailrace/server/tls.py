"""The certificate files, checked before anything slow is done."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tailrace.errors import ConfigError
from tailrace.server.options import ServeArgs

if TYPE_CHECKING:
    from ssl import SSLContext


class Tls(NamedTuple):
    certificate: Path
    key: Path
    client_authorities: Path | None

    def context(self, protocol: str) -> "SSLContext":
        """`protocol` is the name that the handshake gives it (ALPN)."""
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        context.set_alpn_protocols([protocol])
        if self.client_authorities:
            context.load_verify_locations(self.client_authorities)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def read_tls(args: ServeArgs) -> Tls | None:
    if args.ssl_certfile is None:
        return None
    import ssl

    def refuse_password() -> str:
        raise ConfigError("The TLS key has a password, which is not supported.")

    for name in filter(None, (args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)):
        if not Path(name).expanduser().is_file():
            raise ConfigError(f"There is no file {name}, which a TLS option names.")
    certificate, key = (Path(name or args.ssl_certfile).expanduser() for name in (None, args.ssl_keyfile))
    tls = Tls(certificate, key, Path(args.ssl_ca_certs).expanduser() if args.ssl_ca_certs else None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    options = "ssl_certfile and ssl_keyfile must be a PEM certificate and its key"
    try:
        context.load_cert_chain(certificate, key, refuse_password)
        options = "ssl_ca_certs must be PEM certificates"
        if tls.client_authorities:
            context.load_verify_locations(tls.client_authorities)
    except OSError as error:
        raise ConfigError(f"{options}: {error.strerror}.") from None
    return tls
