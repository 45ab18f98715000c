"""Runs OpenTofu on a copy of a template, with the cloud's real plugin and no network."""

import os
import shutil
import subprocess
from pathlib import Path

TEMPLATES = Path(__file__).parents[2] / "deploy"


class Tofu:
    def __init__(self, scratch, template, source):
        program = f"terraform-provider-{source.partition('/')[2]}"
        plugin = shutil.which(program)
        assert plugin, f"{program} is not on PATH; conda-forge has it"
        self.folder = shutil.copytree(TEMPLATES, scratch, dirs_exist_ok=True) / template
        # An override needs no `init`, which would go to the network.
        override = f'"{source}" = "{Path(plugin).resolve().parent}"'
        settings = scratch / "tofurc"
        settings.write_text(f"provider_installation {{\ndev_overrides {{\n{override}\n}}\n}}\n")
        self._env = os.environ | {"TF_CLI_CONFIG_FILE": str(settings)}

    def __call__(self, command, *options):
        done = subprocess.run(
            ["tofu", command, "-no-color", *options],
            cwd=self.folder,
            env=self._env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
