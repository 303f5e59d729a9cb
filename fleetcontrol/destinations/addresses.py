"""Which addresses are the server's own network, and the form in which one is allowed. Nothing here connects."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from fleetcontrol.validation.refusals import Invalid

Address = IPv4Address | IPv6Address

_NAT64 = IPv6Network("64:ff9b::/96")
# Python counts these as public: Azure's address for a machine's own host, and on some versions the protocols' block.
_ALSO_INTERNAL = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"))
_WITH_PORT = re.compile(r"(?:\[(?P<bracketed>.+)\]|(?P<bare>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*[a-z_][a-z0-9_-]{0,62}")
_FORM = "Use a host name, an address or a network, with a port if you like: chat.internal:8443, or 10.1.0.0/16."


def unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    return (
        IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour or address
    )


def is_internal(address: Address) -> bool:
    """Whether it is anything but one host on the public internet."""
    address = unwrapped(address)
    is_local = address.is_site_local if isinstance(address, IPv6Address) else any(address in n for n in _ALSO_INTERNAL)
    return is_local or address.is_multicast or address.is_reserved or not address.is_global


@dataclass(frozen=True)
class Place:
    """A host's name or a network, on one port or on all."""

    where: str | IPv4Network | IPv6Network
    port: int | None = None

    @classmethod
    def parse(cls, typed: str) -> "Place":
        """Also takes a URL, of which it keeps the host and any port."""
        text = typed.strip().lower()
        if "://" in text:
            text = re.split("[/?#]", text.partition("://")[2])[0].rpartition("@")[2]
        parts = _WITH_PORT.fullmatch(text := text.rstrip("/"))
        host = (parts["bracketed"] or parts["bare"] if parts else text).removesuffix(".")
        port = int(parts["port"]) if parts and parts["port"] else None
        if (port is None or 0 < port < 65536) and "%" not in host:
            with suppress(ValueError):
                return cls(
                    ip_network(host, strict=False) if "/" in host else ip_network(unwrapped(ip_address(host))), port
                )
            if _NAME.fullmatch(host):
                return cls(host, port)
        raise Invalid(_FORM, field="address")

    def __str__(self) -> str:
        where = self.where
        host = str(where if isinstance(where, str) or where.num_addresses > 1 else where.network_address)
        return host if self.port is None else f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
