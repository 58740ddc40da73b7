"""Hosts in network namespaces, on one bridge with a DNS server. Only for use under run.sh."""

import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

_NETWORK = "10.77.0"
_BRIDGE = "lan"
_BRIDGE_IP = f"{_NETWORK}.1"


def _run(*command):
    subprocess.run(command, check=True)


@dataclass(frozen=True)
class Host:
    """`name` is also that of its namespace, and of its port on the bridge."""

    name: str
    ip: str
    process: subprocess.Popen

    def unplug(self):
        """Its packets vanish in both directions, with no error to either side."""
        _run("ip", "link", "set", self.name, "nomaster")

    def plug_in(self):
        _run("ip", "link", "set", self.name, "master", _BRIDGE)

    def isolate(self, on=True):
        """Isolated hosts cannot reach each other, and can reach all the rest."""
        _run("bridge", "link", "set", "dev", self.name, "isolated", "on" if on else "off")


class Lan:
    """This process is on the bridge too. Logs go to `folder`."""

    def __init__(self, folder):
        if "KVRELAY_TEST_SANDBOX" not in os.environ:
            raise RuntimeError("this changes mounts and links, so run it with `make test-network`")
        self._folder = folder
        self._records = folder / "hosts"
        self._hosts = 0
        self._mount_own_files()
        _run("ip", "link", "set", "lo", "up")
        # Without an address of its own, a bridge takes a port's and changes it as ports leave.
        _run("ip", "link", "add", _BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
        _run("ip", "address", "add", f"{_BRIDGE_IP}/24", "dev", _BRIDGE)
        _run("ip", "link", "set", _BRIDGE, "up")
        self._dns = self._start_dns()

    def start(self, name, command, env=None):
        """Run `command` on a new host."""
        self._hosts += 1
        ip = f"{_NETWORK}.{10 + self._hosts}"
        _run("ip", "netns", "add", name)
        _run("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
        _run("ip", "link", "set", name, "master", _BRIDGE, "up")
        _run("ip", "-netns", name, "address", "add", f"{ip}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _run("ip", "-netns", name, "link", "set", link, "up")
        return Host(name, ip, self._spawn(name, ["ip", "netns", "exec", name, *command], env))

    def publish(self, name, host):
        """Add `host` to the addresses of a DNS name."""
        with self._records.open("a") as records:
            print(host.ip, name, file=records)
        self._dns.send_signal(signal.SIGHUP)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def _mount_own_files(self):
        """`ip netns` keeps its names in /run, where /etc/resolv.conf may also point."""
        _run("mount", "-t", "tmpfs", "tmpfs", "/run")
        target = Path("/etc/resolv.conf").resolve()
        if target.is_relative_to("/run"):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        own = self._folder / "resolv.conf"
        own.write_text(f"nameserver {_BRIDGE_IP}\n")
        _run("mount", "--bind", own, target)

    def _start_dns(self):
        self._records.touch()
        command = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]
        command += [f"--listen-address={_BRIDGE_IP}", "--bind-interfaces", "--local=/#/"]
        return self._spawn("dnsmasq", [*command, f"--addn-hosts={self._records}"])

    def _spawn(self, name, command, env=None):
        with (self._folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                command,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
