"""Runs a loopback cloud's boot data as a real worker, without touching this computer.

The script works under a scratch root. The programs in STAND_INS replace the real ones, pip has
no index, and every library that would look for a cloud's metadata address is sent to loopback.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from providers.local.processes import MARKER, kill_machine

STAND_INS = {
    "shutdown": 'touch "$root/run/power-off"',
    "apt-get": 'echo "apt-get $*" >>"$root/commands.log"; exit 100',
    "reboot": 'touch "$root/run/reboot"',
    # The GPUs that were bought.
    "nvidia-smi": r"""
boot=$(cat "$root"/{var/lib/spot-supervisor,tmp/spot-agent.*}/boot.json 2>/dev/null)
[[ $boot =~ \"gpus\":([0-9]+),\"accelerator\":\"([^\"]*) ]]
for ((n = 0; n < BASH_REMATCH[1]; n++)); do echo "NVIDIA ${BASH_REMATCH[2]}"; done
""",
    # Starts the one unit as systemd would: detached, once, with its environment file.
    "systemctl": """
echo "systemctl $*" >>"$root/commands.log"
[[ $1 == list-jobs && -e $root/run/reboot ]] && echo "7 reboot.target start waiting"
[[ " $* " == *" start "* && ! -e $root/run/service.pid ]] || exit 0
setting() { sed -n "s/^$1=//p" "$root"/etc/systemd/system/*.service; }
set -am; . "$(setting EnvironmentFile)"
$(setting ExecStart) </dev/null &
echo $! >"$root/run/service.pid"
""",
}


class GuestMachine:
    """`metadata_url` is a loopback URL, and reaches the agent as SPOT_METADATA_URL.

    `on_power_off` is called, from a thread, once the guest has shut itself down. `env` adds to or
    overrides the machine's environment. `python` is the machine's own interpreter.
    With `as_command` there is no systemd, and the machine is off once the script has exited.
    """

    def __init__(
        self,
        root,
        boot_script,
        metadata_url,
        on_power_off=None,
        env=None,
        python=sys.executable,
        as_command=False,
    ):
        address = urlsplit(metadata_url)
        assert address.hostname == "127.0.0.1", "a guest may only know a loopback metadata server"
        self.root = Path(root)
        self.on_power_off = on_power_off
        self.as_command = as_command
        self.powered_off = threading.Event()
        self._halted = threading.Event()
        self._boot = None
        self.env = {
            "PATH": f"{self.root}/sbin:{Path(python).parent}:/usr/bin:/bin",
            "HOME": str(self.root / "root"),
            "TMPDIR": str(self.root / "tmp"),
            "SPOT_ROOT": str(self.root),
            "SPOT_METADATA_URL": metadata_url,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_INDEX_URL": (self.root / "no-index").as_uri(),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": metadata_url,
            "AZURE_MSI_ENDPOINT": f"{metadata_url}/metadata/identity/oauth2/token",
            "GCE_METADATA_HOST": address.netloc,
            "GCE_METADATA_IP": address.netloc,
            "NO_GCE_CHECK": "true",
            "HF_HUB_OFFLINE": "1",
            MARKER: str(self.root),
            **(env or {}),
        }
        for folder in ("sbin", "root", "tmp", "etc/systemd/system"):
            (self.root / folder).mkdir(parents=True)
        for name, body in STAND_INS.items():
            program = self.root / "sbin" / name
            program.write_text(f"#!/bin/bash\nroot='{self.root}'\n{body}\n")
            program.chmod(0o755)
            assert os.access(program, os.X_OK), "the real command would run in its place"
        (self.root / "etc/profile").write_text("export FROM_PROFILE=yes; dir=/nonexistent\n")
        (self.root / "user-data").write_text(boot_script)

    def start(self):
        """Power on and run the boot script. After `kill`, this is a reboot."""
        shutil.rmtree(self.root / "run", ignore_errors=True)
        (self.root / ("run" if self.as_command else "run/systemd/system")).mkdir(parents=True)
        (self.root / "proc/sys/kernel/random").mkdir(parents=True, exist_ok=True)
        (self.root / "proc/sys/kernel/random/boot_id").write_text(f"{uuid.uuid4()}\n")
        self._halted = threading.Event()
        with (self.root / "console.log").open("ab") as console:
            self._boot = subprocess.Popen(
                ["bash", str(self.root / "user-data")],
                cwd=self.root,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        if self.as_command:
            (self.root / "run/service.pid").write_text(str(self._boot.pid))
        threading.Thread(target=self._watch_power, args=[self._halted], daemon=True).start()
        return self

    def shut_down(self, grace_s=10):
        """An orderly shutdown: SIGTERM for the agent's service, and then the power goes."""
        with suppress(OSError, ValueError):
            pid = int((self.root / "run/service.pid").read_text())
            deadline = time.monotonic() + grace_s
            if grace_s and self._owns(pid):
                os.kill(pid, signal.SIGTERM)
            while self._owns(pid) and time.monotonic() < deadline:
                time.sleep(0.05)
        self.kill()

    def send_sigterm(self):
        """A command's eviction notice."""
        self._boot.terminate()

    @property
    def exit_code(self):
        return self._boot.poll()

    def kill(self):
        """Cut the power. The disk stays, for the test to look at."""
        self._halted.set()
        if self._boot:
            kill_machine(self.root)
            self._boot.wait()

    def console(self):
        return (self.root / "console.log").read_text(errors="replace")

    def _owns(self, pid):
        return f"{MARKER}={self.root}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()

    def _watch_power(self, halted):
        while not halted.wait(0.1):
            if (self.root / "run/reboot").exists():
                self.shut_down(grace_s=60)
                self.start()
            elif (self.root / "run/power-off").exists() or (
                self.as_command and self.exit_code is not None
            ):
                self.shut_down()
                if self.on_power_off:
                    self.on_power_off()
                self.powered_off.set()
