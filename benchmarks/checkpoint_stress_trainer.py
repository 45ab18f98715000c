"""The trainer for checkpoint_stress.py. Every byte that it saves follows from the step.

It writes as each real trainer does, only slowly enough to be killed in the act, and judges what
it is given to resume from without any of the project's code.
"""

import io
import json
import os
import random
import shutil
import sys
import time
import zipfile
from pathlib import Path

FORMAT = os.environ["FORMAT"]
CHECKPOINTS = Path(os.environ["CHECKPOINT_DIR"])
OUTPUTS = Path(os.environ["OUTPUT_DIR"])
NOTES = Path(os.environ["NOTES"], os.environ["SPOT_ATTEMPT"])
MIB = 1 << 20
LOG = "frames.dat"
SEALED = ("marker", "huggingface", "dcp")


def tensor(seed, size_bytes):
    return random.Random(seed).randbytes(size_bytes)


def files_at(step):
    """By path in CHECKPOINT_DIR, in the order of writing."""
    frozen = tensor("frozen", 2 * MIB)
    moving = step.to_bytes(4) + tensor(step, 3 * MIB)  # no structure shows that this is torn
    other = moving[:MIB][::-1]
    state = json.dumps({"global_step": step}, indent=4).encode()
    shards = {"__0_0.distcp": moving, "__1_0.distcp": moving[::-1]}
    shards[".metadata"] = " ".join(shards).encode()
    layouts = {
        "marker": lambda: under(f"step-{step}", frozen=frozen, moving=moving, _SUCCESS=b""),
        "huggingface": lambda: under(
            f"checkpoint-{step}", frozen=frozen, moving=moving, **{"trainer_state.json": state}
        ),
        "lightning": lambda: {f"step={step}.ckpt": as_zip(moving)},
        "dcp": lambda: under("last", **shards),
        "file": lambda: {"last.pkl": moving + frozen},
        "weights and epoch": lambda: {"weights.h5": moving + frozen, "epoch.json": state},
        "renamed siblings": lambda: {f"net_{step}.pth": moving, f"opt_state_{step}.pth": other},
        "tracker": lambda: under(f"iter_{step}", **shards) | {"tracker": b"%d" % step},
        "latest": lambda: (
            under(f"step{step}", **{"a.bin": moving, "b.bin": other}) | {"latest": b"step%d" % step}
        ),
        "nested, with a log": lambda: under("run/weights", **{"last.pt": moving, "q1.pt": other}),
    }
    return layouts[FORMAT]()


def under(folder, **files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def as_zip(data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo("moving"), data)
    return packed.getvalue()


def write_slowly(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", 0) as file:
        for start in range(0, len(data), MIB):
            file.write(data[start : start + MIB])
            note("phase", "save")  # only now is there something to tear
            time.sleep(0.008)


def save(files):
    for name, data in files.items():
        path = CHECKPOINTS / name
        if FORMAT in ("lightning", "renamed siblings") or path.name == ".metadata":
            draft = path.with_name(f"{path.name}.tmp")
            write_slowly(draft, data)
            draft.rename(path)
        else:
            write_slowly(path, data)


def remove_slowly(path):
    """The marker goes last, which is the worst case."""
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    for file in sorted(files, key=lambda file: -file.stat().st_size):
        file.unlink()
        time.sleep(0.015)
    shutil.rmtree(path, ignore_errors=True)


def tops(files):
    return {name.partition("/")[0] for name in files}


def is_left_by_rotation(files, step):
    """Whole files of earlier saves. Each kill during a rotation can leave one more save's."""
    while files and step > 1:
        step -= 1
        files = files - files_at(step).items()
    return not files


def restored_step():
    """Ends the run unless the folder is exactly as some step's save left it."""
    files = [file for file in CHECKPOINTS.rglob("*") if file.is_file()]
    found = {str(file.relative_to(CHECKPOINTS)): file.read_bytes() for file in files}
    log = found.pop(LOG, b"")
    if not found:
        return 0
    # Outputs are written before the save, so they may be ahead of it but never behind.
    for step in range(int((OUTPUTS / "step").read_text()), 0, -1):
        expected = files_at(step)
        if not expected.items() <= found.items():
            continue
        rest = found.items() - expected.items()
        if rest and (FORMAT in SEALED or not is_left_by_rotation(rest, step)):
            break
        if "log" in FORMAT and b"step %d\n" % step not in log:
            break
        if Path(os.environ["RESUME_FROM"]).relative_to(CHECKPOINTS).parts[0] in tops(expected):
            return step
    print("torn:", {name: (len(data), data[:4]) for name, data in found.items()})
    note("restored", "torn")
    sys.exit(1)


def note(name, value):
    draft = NOTES / "draft"
    draft.write_text(str(value))
    draft.rename(NOTES / name)


def main():
    NOTES.mkdir()
    note("pid", os.getpid())
    step = restored_step()
    note("restored", step)
    chance = random.Random(f"{os.environ['SEED']}/{os.environ['SPOT_ATTEMPT']}")
    log = (CHECKPOINTS / LOG if "log" in FORMAT else Path(os.devnull)).open("ab", 0)
    while True:
        step += 1
        log.write(b"step %d\n" % step)
        (OUTPUTS / "draft").write_text(str(step))
        (OUTPUTS / "draft").rename(OUTPUTS / "step")
        saved = files_at(step)
        save(saved)
        with (NOTES / "saves").open("a") as saves:
            print(step, time.time_ns(), file=saves)
        note("phase", "rotation")
        for old in set(os.listdir(CHECKPOINTS)) - tops([LOG, *saved]):
            remove_slowly(CHECKPOINTS / old)
        note("phase", "training")
        time.sleep(chance.uniform(0.05, 0.4) + (2.6 * chance.randrange(2) * (FORMAT not in SEALED)))


if __name__ == "__main__":
    main()
