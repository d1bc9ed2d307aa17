"""Chooses gloo's network interface. Left to itself it takes that of the host's name, which is often loopback."""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

VARIABLE = "GLOO_SOCKET_IFNAME"
ADDRESS_KEY = "tunebook/address-of-last-rank"


def choose_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """The one that routes to MASTER_ADDR, unless the user has chosen. Every rank must call this."""
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    if rank == world_size - 1:
        store.set(ADDRESS_KEY, address)
    if os.environ.get(VARIABLE):
        return
    if ipaddress.ip_address(address).is_loopback:  # Node 0 may know its own name so. Then it looks from the far end.
        address = _own_address_towards(store.get(ADDRESS_KEY).decode())
    for interface, entries in psutil.net_if_addrs().items():
        if address in (entry.address for entry in entries):
            os.environ[VARIABLE] = interface


def _own_address_towards(host: str) -> str:
    """Connecting a datagram socket looks up the route, and sends nothing. gloo prefers IPv4 too."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda found: found[0])
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
