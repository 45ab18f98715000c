"""Fetches the agent. Travels inside the boot script, so it can import nothing of ours."""

import hashlib
import io
import json
import os
import shutil
import sys
import time
import zipfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

NEEDS_INSTALL = 3
# A new identity can take minutes to be honoured by the bucket.
PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 60, 60)


def installed(requirement: str) -> bool:
    name, wanted = requirement.split("==")
    with suppress(PackageNotFoundError):
        return version(name) == wanted
    return False


def download(boot: dict[str, Any], key: str) -> bytes:
    url, options = boot["bucket_url"], boot["bucket_options"]
    if url.startswith("/"):
        return Path(url, key).read_bytes()
    from obstore.store import from_url

    if sealed := boot["sealed_bucket_options"]:
        from cryptography.fernet import Fernet

        options = options | json.loads(Fernet(os.environ["SPOT_JOB_KEY"]).decrypt(sealed))
    plain_http = options.get("endpoint", "").startswith("http://")
    store = from_url(url, config=options, client_options={"allow_http": plain_http})
    for pause_s in PAUSES_S:
        try:
            return bytes(store.get(key).bytes())
        except Exception as error:
            print(str(error).partition("\n")[0], file=sys.stderr)
            time.sleep(pause_s)
    return bytes(store.get(key).bytes())


def main(folder: str, key: str, sha256: str, *requirements: str) -> None:
    if not all(map(installed, requirements)):
        sys.exit(NEEDS_INSTALL)
    try:
        bundle = download(json.loads(Path(folder, "boot.json").read_bytes()), key)
    except Exception as error:  # on one line, which a provider may pass on
        sys.exit(" ".join(str(error).split()))
    if hashlib.sha256(bundle).hexdigest() != sha256:
        sys.exit(f"{key} is not what the controller stored")
    zipfile.ZipFile(io.BytesIO(bundle)).extractall(f"{folder}/unpacking")
    shutil.rmtree(f"{folder}/code", ignore_errors=True)
    os.rename(f"{folder}/unpacking", f"{folder}/code")


if __name__ == "__main__":
    main(*sys.argv[1:])
