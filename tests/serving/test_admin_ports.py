import socket
from contextlib import closing

import pytest
import uvloop

from rankplane.contract.pod import PodSettings
from rankplane.pod.admin import admin_servers
from tests.support.waiting import free_port


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_in_a_cluster_the_admin_and_metrics_ports_take_both_families(tmp_path):
    ports = {"admin_port": free_port(), "metrics_port": free_port()}
    settings = PodSettings(service="a", token_file=tmp_path, cache=tmp_path, state=tmp_path, host="0.0.0.0", **ports)

    async def connect_to_all():
        async with admin_servers(settings, None):
            for address in [(host, port) for host in ("127.0.0.1", "::1") for port in ports.values()]:
                with closing(socket.create_connection(address)) as connection:
                    assert connection.getpeername()[:2] == address

    uvloop.run(connect_to_all())
