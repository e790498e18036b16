"""Growing and shrinking a running local cluster, with the requests that an operator would make.

The cluster's own set is the truth, and `cluster.toml` follows it. So this can be cut short anywhere and run again, and
a controller that was removed by hand is not brought back.
"""

from itertools import count

from hasched.client import routes
from hasched.client.answers import ControllerView
from hasched.client.requests import AddControllerRequest
from hasched.client.transport import Transport
from hasched.deploy.local import LocalCluster

PATIENCE = 30.0


def drop_removed(cluster: LocalCluster, members: list[ControllerView]) -> None:
    """A name may have gone to a controller elsewhere, which was added later."""
    added = {member["name"]: member.get("added", 0) for member in members}
    cluster.keep_only([name for name in added if added[name] <= cluster.layout.added.get(name, 0)])


def add_controller(cluster: LocalCluster, transport: Transport) -> str:
    """Returns its name. It is yet to be started."""
    members = routes.CONTROLLERS.call(transport, patience=PATIENCE)["controllers"]
    # A name that only waits for its host is one that an earlier run has left.
    taken = {
        *cluster.controllers,
        *(member["name"] for member in members if member["version"] or member["role"] != "joining"),
    }
    name = next(name for number in count(1) if (name := f"c{number}") not in taken)
    ports = cluster.free_ports()
    at = cluster.addresses(ports)
    body: AddControllerRequest = {"name": name, "url": at["url"], "raft": at["raft"], "link": at["link"]}
    added = routes.ADD_CONTROLLER.call(transport, body, patience=PATIENCE)
    cluster.add_controller(name, ports, added["added"])
    return name


def remove_controller(cluster: LocalCluster, transport: Transport) -> str:
    """Removes the one that was added last, and returns its name."""
    name = cluster.controllers[-1]
    routes.REMOVE_CONTROLLER.at(name).call(transport, patience=PATIENCE)
    cluster.keep_only(cluster.controllers[:-1])
    cluster.clear(name)
    return name
